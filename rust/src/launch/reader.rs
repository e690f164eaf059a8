//! Reads the tuples that `runtime/native.py` describes a program with. Each starts with its kind.

use firesteel_runner::{Expression, Numbers, Operator, Query, Register, Step};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};
use rustc_hash::FxHashMap;

use super::calls::{Argument, Block, Call, Pattern};
use super::host::Native;
use super::memory::MemoryCheck;
use super::python::Launch;
use super::runner::Runner;

const DEEPEST: usize = 200;

type Object<'py> = Bound<'py, PyAny>;

#[derive(Default)]
pub struct Reader {
    /// Of each register.
    pub names: Vec<String>,
    registers: FxHashMap<String, Register>,
    /// The variables that were named since the present step began.
    seen: Vec<Register>,
    depth: usize,
}

fn refuse<T>(what: &str) -> PyResult<T> {
    Err(PyValueError::new_err(format!("A program has {what}.")))
}

fn parts<'py>(tuple: &Object<'py>) -> PyResult<(String, Vec<Object<'py>>)> {
    let tuple = tuple.cast::<PyTuple>()?;
    Ok((
        tuple.get_item(0)?.extract()?,
        tuple.iter().skip(1).collect(),
    ))
}

impl Reader {
    pub fn register(&mut self, name: &Object<'_>) -> PyResult<Register> {
        let name = name.cast::<PyString>()?.to_str()?;
        let register = self.registers.get(name).copied().unwrap_or_else(|| {
            self.registers.insert(name.to_owned(), self.names.len());
            self.names.push(name.to_owned());
            self.names.len() - 1
        });
        self.seen.push(register);
        Ok(register)
    }

    pub fn each<T>(
        &mut self,
        items: &Object<'_>,
        read: impl Fn(&mut Self, &Object<'_>) -> PyResult<T>,
    ) -> PyResult<Vec<T>> {
        items
            .try_iter()?
            .map(|item| self.inside(&item?, &read))
            .collect()
    }

    fn inside<T>(
        &mut self,
        part: &Object<'_>,
        read: impl Fn(&mut Self, &Object<'_>) -> PyResult<T>,
    ) -> PyResult<T> {
        if self.depth == DEEPEST {
            return refuse("an argument that is nested too deeply");
        }
        self.depth += 1;
        let result = read(self, part);
        self.depth -= 1;
        result
    }

    fn optional<T>(
        &mut self,
        part: &Object<'_>,
        read: impl Fn(&mut Self, &Object<'_>) -> PyResult<T>,
    ) -> PyResult<Option<T>> {
        (!part.is_none())
            .then(|| self.inside(part, read))
            .transpose()
    }

    pub fn step(&mut self, step: &Object<'_>) -> PyResult<Step<Native, Call, Block>> {
        self.seen.clear();
        let (kind, parts) = parts(step)?;
        Ok(match (kind.as_str(), parts.as_slice()) {
            ("let", [name, value]) => Step::Let(self.register(name)?, self.expression(value)?),
            ("allocate", [name, bytes, tensor]) => Step::Allocate {
                buffer: self.register(name)?,
                bytes: self.optional(bytes, Self::expression)?,
                make: self.call(name, tensor)?,
            },
            ("reuse", [name, old, tensor]) => Step::Reuse {
                buffer: self.register(name)?,
                old: self.register(old)?,
                restride: (!tensor.is_none())
                    .then(|| self.call(name, tensor))
                    .transpose()?,
            },
            ("launch", [kernel, tensors, numbers, mark]) => {
                let kernel = Native(kernel.cast::<Launch>()?.clone().unbind());
                let tensors = self.each(tensors, Self::register)?;
                let numbers = self.each(numbers, Self::expression)?;
                let (pointers, integers, floats) = kernel.as_ref().arity;
                if (tensors.len(), numbers.len()) != (pointers, integers.saturating_add(floats)) {
                    return refuse("a launch without every argument of its kernel");
                }
                Step::Launch {
                    kernel,
                    tensors,
                    numbers: Numbers::new(numbers, integers),
                    mark: mark.extract()?,
                }
            }
            ("call" | "check", [results, value, mark]) => Step::Call {
                call: self.call(results, value)?,
                variables: self.seen.clone(),
                waits: kind == "call",
                unless: None,
                mark: mark.extract()?,
            },
            ("mend", [results, value, is_sound]) => Step::Call {
                call: self.call(results, value)?,
                unless: Some(Call {
                    value: self.argument(is_sound)?,
                    results: Pattern::Ignore,
                }),
                variables: self.seen.clone(),
                waits: true,
                mark: None,
            },
            ("enter", [results, runner, inputs, dead]) => Step::Enter {
                block: Block {
                    runner: runner.cast::<Runner>()?.clone().unbind(),
                    inputs: self.each(inputs, Self::argument)?,
                    results: self.pattern(results)?,
                },
                dead: self.each(dead, Self::register)?,
            },
            ("release", [names]) => Step::Release(self.each(names, Self::register)?),
            _ => return refuse("a step of an unknown kind"),
        })
    }

    fn call(&mut self, results: &Object<'_>, value: &Object<'_>) -> PyResult<Call> {
        Ok(Call {
            value: self.argument(value)?,
            results: self.pattern(results)?,
        })
    }

    fn pattern(&mut self, results: &Object<'_>) -> PyResult<Pattern> {
        Ok(if results.is_none() {
            Pattern::Ignore
        } else if results.is_instance_of::<PyString>() {
            Pattern::Variable(self.register(results)?)
        } else {
            Pattern::Unpack(self.each(results, Self::pattern)?)
        })
    }

    pub fn argument(&mut self, argument: &Object<'_>) -> PyResult<Argument> {
        let (kind, parts) = parts(argument)?;
        Ok(match (kind.as_str(), parts.as_slice()) {
            ("constant", [value]) => Argument::Constant(value.clone().unbind()),
            ("variable", [name]) => Argument::Variable(self.register(name)?),
            ("integer", [value]) => Argument::Integer(self.expression(value)?),
            ("tuple", [items]) => Argument::Tuple(self.each(items, Self::argument)?),
            ("list", [items]) => Argument::List(self.each(items, Self::argument)?),
            ("dict", [keys, values]) => {
                let keys = self.each(keys, Self::argument)?.into_iter();
                Argument::Dict(keys.zip(self.each(values, Self::argument)?).collect())
            }
            ("result", [function, args, keywords]) => Argument::Result(Box::new((
                self.inside(function, Self::argument)?,
                self.inside(args, Self::argument)?,
                self.optional(keywords, Self::argument)?,
            ))),
            ("memory", [check, names]) => Argument::Memory(
                check.cast::<MemoryCheck>()?.clone().unbind(),
                self.each(names, Self::register)?,
            ),
            _ => return refuse("an argument of an unknown kind"),
        })
    }

    /// An integer, a variable's name, or a function's name followed by its operands.
    fn expression(&mut self, value: &Object<'_>) -> PyResult<Expression> {
        if value.is_instance_of::<PyString>() {
            return Ok(Expression::Variable(self.register(value)?));
        }
        if !value.is_instance_of::<PyTuple>() {
            return Ok(Expression::Constant(value.extract()?));
        }
        let (function, operands) = parts(value)?;
        let mut measure = |tensor, query| Ok(Expression::Measure(self.register(tensor)?, query));
        let operator = match (function.as_str(), operands.as_slice()) {
            ("size", [tensor, dim]) => return measure(tensor, Query::Size(dim.extract()?)),
            ("stride", [tensor, dim]) => return measure(tensor, Query::Stride(dim.extract()?)),
            ("storage_offset", [tensor]) => return measure(tensor, Query::StorageOffset),
            ("add", [_, ..]) => Operator::Add,
            ("mul", [_, ..]) => Operator::Mul,
            ("min", [_, ..]) => Operator::Min,
            ("max", [_, ..]) => Operator::Max,
            ("sub", [_, _]) => Operator::Sub,
            ("floordiv", [_, _]) => Operator::FloorDiv,
            ("mod", [_, _]) => Operator::Mod,
            _ => return refuse("a size with an unknown function"),
        };
        let operands = operands.iter().map(|x| self.inside(x, Self::expression));
        let mut operands = operands.collect::<PyResult<Vec<_>>>()?;
        let first = Box::new(operands.remove(0));
        Ok(Expression::Fold(operator, first, operands))
    }
}
