//! A program's steps, cut into stretches that need the host for nothing but memory.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::OnceLock;

use crate::arena::Arena;
use crate::{Expression, Register};

/// `K` is the host's kernel, `C` its call and `B` its block. A watcher knows a step by its mark.
pub enum Step<K, C, B> {
    /// A plain variable is copied, whatever it holds.
    Let(Register, Expression),
    Allocate {
        buffer: Register,
        /// `None` for memory that is not the CPU's.
        bytes: Option<Expression>,
        /// Makes it as a tensor, unless it lies in the arena.
        make: C,
    },
    /// Passes memory on to another variable.
    Reuse {
        buffer: Register,
        old: Register,
        /// Gives the new variable its layout, if it holds a tensor.
        restride: Option<C>,
    },
    Launch {
        kernel: K,
        tensors: Vec<Register>,
        numbers: Numbers,
        mark: Option<usize>,
    },
    Call {
        call: C,
        /// All that it reads or defines.
        variables: Vec<Register>,
        /// False if it looks at nothing that an earlier kernel writes.
        waits: bool,
        /// It is left out, and waits for nothing, if this holds.
        unless: Option<C>,
        mark: Option<usize>,
    },
    /// Runs another program, with the same queue and the same arena.
    Enter {
        block: B,
        /// Forgotten once it has its inputs, so that it can free them.
        dead: Vec<Register>,
    },
    Release(Vec<Register>),
}

/// A launch's integers and then its floats. Most are constants, which are copied all at once.
pub struct Numbers {
    pub(crate) words: Vec<i64>,
    pub(crate) computed: Vec<(usize, Expression)>,
}

impl Numbers {
    pub fn new(numbers: Vec<Expression>, integers: usize) -> Self {
        let (mut words, mut computed) = (vec![0; numbers.len()], Vec::new());
        for (at, number) in numbers.into_iter().enumerate() {
            match number {
                Expression::Constant(value) if at < integers => words[at] = value,
                _ => computed.push((at, number)),
            }
        }
        Self { words, computed }
    }
}

/// A buffer that lives and dies inside one stretch, and that only kernels see.
pub(crate) struct Private {
    /// From the step that allocates it to the one that releases it.
    pub life: Range<usize>,
}

/// Steps of which only the first may wait for kernels. Its sizes are known before the rest runs.
pub(crate) struct Stretch<K, C, B> {
    pub opening: Option<Step<K, C, B>>,
    pub lets: Vec<(Register, Expression)>,
    pub steps: Vec<Step<K, C, B>>,
    pub allocates: bool,
    pub private: Vec<Private>,
    /// `Some` if no private buffer's size changes from call to call.
    pub fixed_arena: Option<OnceLock<Arena>>,
}

pub struct Program<K, C, B> {
    pub(crate) stretches: Vec<Stretch<K, C, B>>,
    pub(crate) limits: Limits,
}

/// In bytes. They bound what running kernels together adds to the peak of memory.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The most that is allocated ahead of time.
    pub slack: i64,
    /// The largest buffer in an arena, and the most by which an arena is larger than it need be.
    pub arena: i64,
}

impl<K, C, B> Program<K, C, B> {
    pub fn new(steps: Vec<Step<K, C, B>>, limits: Limits) -> Self {
        let mut stretches = Vec::new();
        let mut open = Stretch::new();
        // What the open stretch may have changed, and so no size can be read from ahead of it.
        let mut made = HashSet::<Register>::new();
        for step in steps {
            let opens = match &step {
                Step::Call { waits, .. } => *waits,
                Step::Enter { .. } => true,
                Step::Let(_, value) => value.reads(&|register| made.contains(&register)),
                _ => false,
            };
            if opens {
                stretches.push(std::mem::replace(&mut open, Stretch::new()).closed());
                made.clear();
            }
            match &step {
                Step::Allocate { buffer, .. } | Step::Reuse { buffer, .. } => {
                    made.extend([*buffer])
                }
                Step::Call { variables, .. } if !opens => made.extend(variables),
                _ => {}
            }
            match step {
                Step::Let(register, value) => open.lets.push((register, value)),
                _ if opens => open.opening = Some(step),
                _ => open.steps.push(step),
            }
        }
        stretches.push(open.closed());
        Self { stretches, limits }
    }
}

impl<K, C, B> Stretch<K, C, B> {
    fn new() -> Self {
        Self {
            opening: None,
            lets: Vec::new(),
            steps: Vec::new(),
            allocates: false,
            private: Vec::new(),
            fixed_arena: None,
        }
    }

    /// Finds its private buffers.
    fn closed(mut self) -> Self {
        // For each variable, the step that allocated its memory.
        let mut births = HashMap::new();
        for (at, step) in self.steps.iter().enumerate() {
            match step {
                Step::Allocate { buffer, bytes, .. } if bytes.is_some() => {
                    self.allocates = true;
                    births.insert(*buffer, at);
                }
                Step::Reuse { buffer, old, .. } => {
                    let birth = births.remove(old);
                    births.extend(birth.map(|birth| (*buffer, birth)));
                }
                Step::Call { variables, .. } => variables.iter().for_each(|variable| {
                    births.remove(variable);
                }),
                Step::Release(buffers) => {
                    let dead = buffers.iter().filter_map(|buffer| births.remove(buffer));
                    self.private
                        .extend(dead.map(|birth| Private { life: birth..at }));
                }
                _ => {}
            }
        }
        self.private.sort_by_key(|buffer| buffer.life.start);
        let is_fixed = |buffer| matches!(self.bytes_of(buffer), Expression::Constant(_));
        self.fixed_arena = self.private.iter().all(is_fixed).then(OnceLock::new);
        self
    }

    pub(crate) fn bytes_of(&self, buffer: &Private) -> &Expression {
        match &self.steps[buffer.life.start] {
            Step::Allocate {
                bytes: Some(bytes), ..
            } => bytes,
            _ => &Expression::Constant(0),
        }
    }
}
