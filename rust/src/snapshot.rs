//! Tells whether some Python objects still point to what they did, and keeps none of them alive.
//!
//! Guards run after kernels have emptied the caches, and wait for memory at each pointer that they
//! follow. A snapshot knows every address beforehand, and so fetches many at once.

use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::ptr::null_mut;

use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple, PyType};
use rustc_hash::FxHashSet;

use crate::launch::tensors::Direct;
use crate::prefetch::{LINE_BYTES, prefetch};

type Address = usize;

/// How many cache lines are on their way at any time.
const LINES_AHEAD: usize = 48;
/// With more on average, the guards that read a few of them are quicker.
const POINTERS_A_PART: usize = 64;

/// An object that an earlier part points to, and so is alive if that is unchanged.
struct Part {
    object: Address,
    class: Address,
    /// Where its pointers end in `Snapshot::pointers`, and its memory in `Snapshot::lines`.
    pointers_end: u32,
    lines_end: u32,
}

#[pyclass(frozen, module = "firesteel._core.snapshot")]
struct Snapshot {
    parts: Vec<Part>,
    pointers: Vec<Address>,
    lines: Vec<Address>,
    known: FxHashSet<Address>,
    tensors: Vec<Address>,
    tensors_hold: Py<PyAny>,
    /// While they live, no other value can take their addresses.
    #[expect(dead_code)]
    values: Vec<Py<PyAny>>,
}

#[pymethods]
impl Snapshot {
    #[new]
    fn new(
        root: &Bound<'_, PyAny>,
        wanted: FxHashSet<Address>,
        value_types: &Bound<'_, PyTuple>,
        tensor_type: &Bound<'_, PyType>,
        check_of_tensors: &Bound<'_, PyAny>,
        direct: Option<Direct>,
    ) -> PyResult<Self> {
        let py = root.py();
        let (mut parts, mut pointers, mut lines) = (Vec::new(), Vec::new(), Vec::new());
        let (mut tensors, mut values) = (Vec::new(), Vec::new());
        let dict_bytes: usize = py
            .get_type::<PyDict>()
            .getattr("__basicsize__")?
            .extract()?;
        let value_types: Vec<Bound<'_, PyType>> = value_types.extract()?;
        let most_pointers = POINTERS_A_PART * (wanted.len() + 64);
        let mut known = FxHashSet::from_iter([root.as_ptr() as Address]);
        let (mut found, mut seen) = (vec![root.clone()], known.clone());
        while let Some(object) = found.pop() {
            let start = pointers.len();
            // SAFETY: the object is alive.
            unsafe { visit(object.as_ptr(), |pointer| (pointers.push(pointer), true).1) };
            for &pointer in pointers[start..].iter().rev() {
                if !seen.insert(pointer) {
                    continue;
                }
                // SAFETY: no Python code has run since the object was seen to hold it.
                let inner = unsafe { Bound::from_borrowed_ptr(py, pointer as *mut _) };
                // Tuples are compared by value, and another may come to lie in the same place.
                if wanted.contains(&pointer) || inner.is_instance_of::<PyTuple>() {
                    known.insert(pointer);
                    found.push(inner);
                } else if value_types.iter().any(|class| is_a(&inner, class)) {
                    values.push(inner.unbind());
                }
            }
            lines.push(object.as_ptr() as Address);
            if let Ok(dict) = object.cast::<PyDict>() {
                lines.extend(tables_of(dict, dict_bytes));
            } else if is_a(&object, tensor_type) {
                if direct.is_some() {
                    // SAFETY: the loader has checked where a tensor holds that.
                    lines.extend(unsafe { implementation_of(&object) });
                }
                tensors.push(object.clone());
            }
            parts.push(Part {
                object: object.as_ptr() as Address,
                class: object.get_type_ptr() as Address,
                pointers_end: pointers.len().try_into()?,
                lines_end: lines.len().try_into()?,
            });
            if pointers.len() > most_pointers {
                return Err(PyValueError::new_err("The objects hold too much."));
            }
        }
        Ok(Self {
            tensors_hold: (check_of_tensors.call1(PyTuple::new(py, &tensors)?)?).unbind(),
            tensors: tensors.iter().map(|x| x.as_ptr() as Address).collect(),
            parts,
            pointers,
            lines,
            known,
            values,
        })
    }

    fn holds_for(&self, root: &Bound<'_, PyAny>) -> PyResult<bool> {
        if root.as_ptr() as Address != self.parts[0].object || !self.points_as_before() {
            return Ok(false);
        }
        // SAFETY: unchanged objects have just been seen to lead to each.
        let tensor = |&at: &Address| unsafe { Bound::from_borrowed_ptr(root.py(), at as *mut _) };
        let tensors: Vec<_> = self.tensors.iter().map(tensor).collect();
        let tensors = PyTuple::new(root.py(), tensors)?;
        self.tensors_hold
            .bind(root.py())
            .call1(tensors)?
            .is_truthy()
    }

    fn lacks(&self, object: &Bound<'_, PyAny>) -> bool {
        !self.known.contains(&(object.as_ptr() as Address))
    }
}

impl Snapshot {
    /// The first part must be alive.
    fn points_as_before(&self) -> bool {
        let (mut start, mut fetched) = (0, 0);
        self.parts.iter().all(|part| {
            let until = self.lines.len().min(part.lines_end as usize + LINES_AHEAD);
            self.lines[fetched..until]
                .iter()
                .copied()
                .for_each(prefetch);
            let mut expected = self.pointers[start..part.pointers_end as usize].iter();
            (start, fetched) = (part.pointers_end as usize, until);
            let object = part.object as *mut ffi::PyObject;
            // SAFETY: an earlier part points to it, and no Python code has run since that was seen.
            unsafe {
                ffi::Py_TYPE(object) as Address == part.class
                    && visit(object, |pointer| expected.next() == Some(&pointer))
                    && expected.next().is_none()
            }
        })
    }
}

/// Gives `each` the pointers that an object holds. Stops, and returns false, once that does.
///
/// # Safety
/// The object is alive.
unsafe fn visit<F: FnMut(Address) -> bool>(object: *mut ffi::PyObject, mut each: F) -> bool {
    unsafe extern "C" fn pass_on<F: FnMut(Address) -> bool>(
        pointer: *mut ffi::PyObject,
        each: *mut c_void,
    ) -> c_int {
        // SAFETY: `visit` passes its closure.
        c_int::from(!unsafe { (*each.cast::<F>())(pointer as Address) })
    }

    let (mut at, mut key, mut value) = (0, null_mut(), null_mut());
    // SAFETY: the caller's promise. The slot holds such a function or nothing.
    unsafe {
        let class = ffi::Py_TYPE(object);
        let flags = ffi::PyType_GetFlags(class);
        // The collector's way, below, leaves out a dict's keys if they are strings.
        let is_dict = flags & ffi::Py_TPFLAGS_DICT_SUBCLASS != 0;
        while is_dict && ffi::PyDict_Next(object, &mut at, &mut key, &mut value) != 0 {
            if !(each(key as Address) && each(value as Address)) {
                return false;
            }
        }
        // A class may be static, which that way cannot take.
        let kind = flags & (ffi::Py_TPFLAGS_HAVE_GC | ffi::Py_TPFLAGS_TYPE_SUBCLASS);
        if kind != ffi::Py_TPFLAGS_HAVE_GC || class == &raw mut ffi::PyDict_Type {
            return true;
        }
        let slot = ffi::PyType_GetSlot(class, ffi::Py_tp_traverse);
        transmute::<*mut c_void, Option<ffi::traverseproc>>(slot)
            .is_none_or(|list| list(object, pass_on::<F>, (&raw mut each).cast()) == 0)
    }
}

/// Unlike `isinstance`, it runs no Python code.
fn is_a(object: &Bound<'_, PyAny>, class: &Bound<'_, PyType>) -> bool {
    // SAFETY: both are alive.
    unsafe { ffi::PyType_IsSubtype(object.get_type_ptr(), class.as_type_ptr()) != 0 }
}

/// Guesses where a dict has its entries: behind its last pointer that is set. It is only fetched.
fn tables_of(dict: &Bound<'_, PyDict>, dict_bytes: usize) -> impl Iterator<Item = Address> + use<> {
    // SAFETY: these words lie within the object.
    let [keys, values] = unsafe {
        dict.as_ptr()
            .byte_add(dict_bytes)
            .cast::<[Address; 2]>()
            .sub(1)
            .read()
    };
    let (table, bytes) = match (dict.len(), values) {
        (0, _) => (keys, 0),
        (entries, 0) => (keys, LINE_BYTES + 20 * entries),
        (entries, _) => (values, 8 * entries),
    };
    let end = dict.as_ptr() as Address + dict_bytes - 1;
    lines_of(table, bytes).chain([end])
}

/// The same for a tensor, whose first field points to what torch knows of it. That starts with
/// pointers to the storage and to autograd's part.
///
/// # Safety
/// The tensor's class is one of `Direct`'s, or derives from one.
unsafe fn implementation_of(tensor: &Bound<'_, PyAny>) -> impl Iterator<Item = Address> + use<> {
    // SAFETY: the caller's promise.
    let (start, [.., storage, autograd]) = unsafe {
        let start = tensor.as_ptr().add(1).cast::<*const [Address; 4]>().read();
        (start as Address, start.read())
    };
    let others =
        lines_of(storage, 64).chain(lines_of(autograd, 192).filter(move |_| autograd != 0));
    lines_of(start, 176).chain(others)
}

fn lines_of(start: Address, bytes: usize) -> impl Iterator<Item = Address> {
    (start - start % LINE_BYTES..start.saturating_add(bytes)).step_by(LINE_BYTES)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Snapshot>()
}
