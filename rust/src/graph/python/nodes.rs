//! Reads FX nodes into flat tables, running no Python code for any of them.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyList, PySlice, PyString, PyTuple, PyType};
use rustc_hash::FxHashMap;

const MAX_NESTING: usize = 64;

enum Tag {
    Operand,
    Int,
    Float,
    Text,
    Slice,
    Container,
    Object,
}

struct Reader<'py> {
    node_type: Bound<'py, PyType>,
    /// The value number of each node, by address.
    values: FxHashMap<usize, u32>,
    texts: FxHashMap<Box<str>, u64>,
    /// Objects known by address. Holding them keeps their addresses from being reused.
    objects: FxHashMap<usize, Bound<'py, PyAny>>,
    /// The call being read, with a blank for each operand.
    words: Vec<u64>,
    operands: Vec<u32>,
}

impl<'py> Reader<'py> {
    fn push(&mut self, tag: Tag, word: u64) {
        self.words.extend([tag as u64, word]);
    }

    fn object(&mut self, object: &Bound<'py, PyAny>) {
        let address = object.as_ptr() as usize;
        (self.objects.entry(address)).or_insert_with(|| object.clone());
        self.push(Tag::Object, address as u64);
    }

    fn container(&mut self, container: &Bound<'py, PyAny>, length: usize) {
        self.push(Tag::Container, length as u64);
        self.words.push(container.get_type_ptr() as u64);
    }

    fn text(&mut self, text: &str) {
        let number = self.texts.get(text).copied().unwrap_or_else(|| {
            let number = self.texts.len() as u64;
            self.texts.insert(text.into(), number);
            number
        });
        self.push(Tag::Text, number);
    }

    fn read(&mut self, item: &Bound<'py, PyAny>, depth: usize) -> PyResult<()> {
        let py = item.py();
        if depth > MAX_NESTING {
            let message = format!("a node's arguments nest more than {MAX_NESTING} deep");
            return Err(PyValueError::new_err(message));
        }
        if item.get_type_ptr() == self.node_type.as_type_ptr() {
            let value = self.values.get(&(item.as_ptr() as usize)).ok_or_else(|| {
                PyValueError::new_err(format!("node {item} is read before it is defined"))
            })?;
            self.operands.push(*value);
            self.push(Tag::Operand, 0);
        } else if item.is_exact_instance_of::<PyInt>() {
            match item.extract::<i64>() {
                Ok(int) => self.push(Tag::Int, int as u64),
                Err(_) => self.object(item),
            }
        } else if let Ok(float) = item.cast_exact::<PyFloat>() {
            self.push(Tag::Float, float.value().to_bits());
        } else if let Ok(text) = item.cast_exact::<PyString>() {
            match text.to_str() {
                Ok(text) => self.text(text),
                Err(_) => self.object(item),
            }
        } else if let Ok(tuple) = item.cast::<PyTuple>() {
            self.container(item, tuple.len());
            for element in tuple {
                self.read(&element, depth + 1)?;
            }
        } else if let Ok(list) = item.cast::<PyList>() {
            self.container(item, list.len());
            for element in list {
                self.read(&element, depth + 1)?;
            }
        } else if let Ok(dict) = item.cast::<PyDict>() {
            self.container(item, dict.len());
            for (key, element) in dict {
                self.read(&key, depth + 1)?;
                self.read(&element, depth + 1)?;
            }
        } else if item.is_exact_instance_of::<PySlice>() {
            self.push(Tag::Slice, 0);
            let (start, stop) = (intern!(py, "start"), intern!(py, "stop"));
            for part in [start, stop, intern!(py, "step")] {
                self.read(&item.getattr(part)?, depth + 1)?;
            }
        } else {
            self.object(item);
        }
        Ok(())
    }
}

type Columns = (Vec<u32>, Vec<u32>, Vec<u32>, Vec<u32>);

#[pyfunction]
pub fn read_nodes<'py>(
    node_type: Bound<'py, PyType>,
    leaves: &Bound<'py, PyDict>,
    first_row_value: u32,
    rows: &Bound<'py, PyList>,
) -> PyResult<Columns> {
    let py = rows.py();
    let mut reader = Reader {
        node_type,
        values: FxHashMap::default(),
        texts: FxHashMap::default(),
        objects: FxHashMap::default(),
        words: Vec::new(),
        operands: Vec::new(),
    };
    reader.values.reserve(leaves.len() + rows.len());
    for (node, value) in leaves.copy()? {
        (reader.values).insert(node.as_ptr() as usize, value.extract()?);
    }
    let (op, target) = (intern!(py, "op"), intern!(py, "target"));
    let fields = [op, target, intern!(py, "_args"), intern!(py, "_kwargs")];
    let mut numbers: FxHashMap<Vec<u64>, u32> = FxHashMap::default();
    let (mut calls, mut examples, mut offsets) = (Vec::new(), Vec::new(), vec![0]);
    for (row, node) in rows.iter().enumerate() {
        reader.words.clear();
        for field in fields {
            reader.read(&node.getattr(field)?, 0)?;
        }
        calls.push(numbers.get(&reader.words).copied().unwrap_or_else(|| {
            numbers.insert(reader.words.clone(), examples.len() as u32);
            examples.push(row as u32);
            examples.len() as u32 - 1
        }));
        offsets.push(u32::try_from(reader.operands.len())?);
        let value = u32::try_from(first_row_value as usize + row)?;
        reader.values.insert(node.as_ptr() as usize, value);
    }
    Ok((calls, examples, offsets, reader.operands))
}
