//! The kinds of container, and how each is taken apart and put together.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList, PyString, PyTuple, PyType};
use pyo3::{PyTypeInfo, intern};

pub type Object<'py> = Bound<'py, PyAny>;

/// A structure is a list of these, each parent before its children.
pub struct Node {
    pub kind: Kind,
    pub arity: usize,
}

pub enum Kind {
    Leaf,
    Tuple,
    List,
    Dict {
        keys: Py<PyList>,
    },
    OrderedDict {
        keys: Py<PyList>,
    },
    NamedTuple {
        class: Py<PyAny>,
    },
    Registered {
        class: Py<PyAny>,
        context: Py<PyAny>,
    },
}

/// The Python objects that say what is a container.
pub struct Known {
    /// torch's own table and not a copy, so types registered later are seen.
    registered: Py<PyDict>,
    pub ordered_dict: Py<PyAny>,
    pub default_dict: Py<PyAny>,
    pub deque: Py<PyAny>,
    /// The function `collections.namedtuple`, which torch uses as the type of every named tuple.
    pub named_tuple: Py<PyAny>,
}

impl Known {
    pub fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static KNOWN: PyOnceLock<Known> = PyOnceLock::new();
        KNOWN.get_or_try_init(py, || {
            let compat = py.import("firesteel._compat.pytree")?;
            let collections = py.import("collections")?;
            Ok(Self {
                registered: compat.getattr("REGISTERED_TYPES")?.extract()?,
                ordered_dict: collections.getattr("OrderedDict")?.unbind(),
                default_dict: collections.getattr("defaultdict")?.unbind(),
                deque: collections.getattr("deque")?.unbind(),
                named_tuple: collections.getattr("namedtuple")?.unbind(),
            })
        })
    }
}

/// Takes containers apart, for the length of one call.
pub struct Splitter<'py> {
    known: &'static Known,
    // Neighbours tend to have one type, so remembering the last saves most look-ups.
    last_leaf: Option<Bound<'py, PyType>>,
    last_named_tuple: Option<Bound<'py, PyType>>,
}

impl<'py> Splitter<'py> {
    pub fn new(py: Python<'py>) -> PyResult<Self> {
        Ok(Self {
            known: Known::get(py)?,
            last_leaf: None,
            last_named_tuple: None,
        })
    }

    #[inline]
    pub fn is_known_leaf(&self, value: &Object<'py>) -> bool {
        is_instance_of_last(value, &self.last_leaf)
    }

    /// Appends the children of `value` in order. No Python code sees them half read, so a
    /// callback that edits the container does no harm.
    pub fn split(
        &mut self,
        value: &Object<'py>,
        children: &mut Vec<Object<'py>>,
    ) -> PyResult<Kind> {
        let py = value.py();
        if let Ok(tuple) = value.cast_exact::<PyTuple>() {
            children.extend(tuple.iter());
            return Ok(Kind::Tuple);
        }
        if let Ok(list) = value.cast_exact::<PyList>() {
            children.extend(list.iter());
            return Ok(Kind::List);
        }
        if let Ok(dict) = value.cast_exact::<PyDict>() {
            let keys = dict.keys().unbind();
            children.extend(dict.iter().map(|(_, child)| child));
            return Ok(Kind::Dict { keys });
        }
        let class = value.get_type();
        if class.is(&self.known.ordered_dict) {
            let keys = split_ordered_dict(value.cast()?, children)?.unbind();
            return Ok(Kind::OrderedDict { keys });
        }
        if is_instance_of_last(value, &self.last_named_tuple)
            || value.is_instance_of::<PyTuple>() && is_named_tuple(&class)?
        {
            self.last_named_tuple = Some(class.clone());
            extend_from_iterable(children, value)?;
            return Ok(Kind::NamedTuple {
                class: class.into_any().unbind(),
            });
        }
        let Some(functions) = self.known.registered.bind(py).get_item(&class)? else {
            self.last_leaf = Some(class);
            return Ok(Kind::Leaf);
        };
        let parts = functions.call_method1(intern!(py, "flatten_fn"), (value,))?;
        let Ok([items, context]) = parts.extract::<[Object; 2]>() else {
            return Err(PyTypeError::new_err(format!(
                "The flatten function registered for {class} must return (children, context)."
            )));
        };
        extend_from_iterable(children, &items)?;
        Ok(Kind::Registered {
            class: class.into_any().unbind(),
            context: context.unbind(),
        })
    }
}

#[inline]
fn is_instance_of_last(value: &Object<'_>, last: &Option<Bound<'_, PyType>>) -> bool {
    last.as_ref()
        .is_some_and(|class| class.as_type_ptr() == value.get_type_ptr())
}

/// Appends the values and returns the keys.
fn split_ordered_dict<'py>(
    dict: &Bound<'py, PyDict>,
    values: &mut Vec<Object<'py>>,
) -> PyResult<Bound<'py, PyList>> {
    let keys: Bound<PyList> = PyList::type_object(dict.py()).call1((dict,))?.cast_into()?;
    // The plain dict underneath is quicker to read, and in the same order until `move_to_end`.
    let base = values.len();
    let in_order = dict
        .iter()
        .zip(&keys)
        .take_while(|((stored, _), key)| stored.is(key));
    values.extend(in_order.map(|((_, value), _)| value));
    for key in keys.iter().skip(values.len() - base) {
        values.push(dict.as_any().get_item(key)?);
    }
    Ok(keys)
}

fn extend_from_iterable<'py>(into: &mut Vec<Object<'py>>, items: &Object<'py>) -> PyResult<()> {
    for item in items.try_iter()? {
        into.push(item?);
    }
    Ok(())
}

fn is_named_tuple(class: &Bound<'_, PyType>) -> PyResult<bool> {
    let py = class.py();
    let has_method = |name| PyResult::Ok(class.getattr_opt(name)?.is_some_and(|m| m.is_callable()));
    let has_fields = class
        .getattr_opt(intern!(py, "_fields"))?
        .is_some_and(|fields| {
            let names = fields.cast::<PyTuple>();
            names.is_ok_and(|names| {
                names
                    .iter()
                    .all(|name| name.is_exact_instance_of::<PyString>())
            })
        });
    Ok(has_fields && has_method(intern!(py, "_make"))? && has_method(intern!(py, "_asdict"))?)
}

impl Kind {
    pub fn join<'py>(
        &self,
        py: Python<'py>,
        children: impl ExactSizeIterator<Item = Object<'py>>,
    ) -> PyResult<Object<'py>> {
        match self {
            Self::Leaf => Err(PyValueError::new_err("A leaf has no children.")),
            Self::Tuple => Ok(PyTuple::new(py, children)?.into_any()),
            Self::List => Ok(PyList::new(py, children)?.into_any()),
            Self::Dict { keys } => {
                let dict = PyDict::new(py);
                for (key, child) in keys.bind(py).iter().zip(children) {
                    dict.set_item(key, child)?;
                }
                Ok(dict.into_any())
            }
            Self::OrderedDict { keys } => {
                let dict = Known::get(py)?.ordered_dict.bind(py).call0()?;
                for (key, child) in keys.bind(py).iter().zip(children) {
                    dict.set_item(key, child)?;
                }
                Ok(dict)
            }
            Self::NamedTuple { class } => class.bind(py).call1(PyTuple::new(py, children)?),
            Self::Registered { class, context } => {
                let Some(functions) = Known::get(py)?.registered.bind(py).get_item(class)? else {
                    return Err(PyValueError::new_err(format!(
                        "Cannot rebuild a {class}: it is not registered with torch.utils._pytree."
                    )));
                };
                let children = PyList::new(py, children)?;
                functions.call_method1(intern!(py, "unflatten_fn"), (children, context))
            }
        }
    }

    /// The type and the context that torch's `TreeSpec` has for this node.
    pub fn to_python<'py>(&self, py: Python<'py>) -> PyResult<(Object<'py>, Object<'py>)> {
        let known = Known::get(py)?;
        let own = |object: &Py<PyAny>| object.bind(py).clone();
        let none = || py.None().into_bound(py);
        let copy = |keys: &Py<PyList>| keys.bind(py).get_slice(0, usize::MAX).into_any();
        Ok(match self {
            Self::Leaf => (none(), none()),
            Self::Tuple => (PyTuple::type_object(py).into_any(), none()),
            Self::List => (PyList::type_object(py).into_any(), none()),
            Self::Dict { keys } => (PyDict::type_object(py).into_any(), copy(keys)),
            Self::OrderedDict { keys } => (own(&known.ordered_dict), copy(keys)),
            Self::NamedTuple { class } => (own(&known.named_tuple), own(class)),
            Self::Registered { class, context } => (own(class), own(context)),
        })
    }

    /// The inverse of `to_python`.
    pub fn from_python(class: Object<'_>, context: Object<'_>, arity: usize) -> PyResult<Self> {
        let py = class.py();
        let known = Known::get(py)?;
        let keys = || match context.cast::<PyList>() {
            Ok(keys) if keys.len() == arity => Ok(keys.get_slice(0, arity).unbind()),
            _ => Err(PyValueError::new_err(
                "A dict's context is a list of one key per child.",
            )),
        };
        Ok(if class.is_none() {
            Self::Leaf
        } else if class.is(PyTuple::type_object(py)) {
            Self::Tuple
        } else if class.is(PyList::type_object(py)) {
            Self::List
        } else if class.is(PyDict::type_object(py)) {
            Self::Dict { keys: keys()? }
        } else if class.is(&known.ordered_dict) {
            Self::OrderedDict { keys: keys()? }
        } else if class.is(&known.named_tuple) {
            Self::NamedTuple {
                class: context.unbind(),
            }
        } else {
            Self::Registered {
                class: class.unbind(),
                context: context.unbind(),
            }
        })
    }

    /// The Python objects that this holds.
    pub fn objects(&self) -> [Option<&Py<PyAny>>; 2] {
        match self {
            Self::Leaf | Self::Tuple | Self::List => [None, None],
            Self::Dict { keys } | Self::OrderedDict { keys } => [Some(keys.as_any()), None],
            Self::NamedTuple { class } => [Some(class), None],
            Self::Registered { class, context } => [Some(class), Some(context)],
        }
    }

    pub fn equals(&self, py: Python<'_>, other: &Self) -> PyResult<bool> {
        if std::mem::discriminant(self) != std::mem::discriminant(other) {
            return Ok(false);
        }
        for pair in self.objects().into_iter().zip(other.objects()) {
            if let (Some(mine), Some(theirs)) = pair
                && !mine.is(theirs)
                && !mine.bind(py).eq(theirs)?
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The keys, for the three dict types that may stand in for one another in `tree_map`.
    pub fn dict_keys<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyList>>> {
        Ok(match self {
            Self::Dict { keys } | Self::OrderedDict { keys } => Some(keys.bind(py).clone()),
            Self::Registered { class, context } if class.is(&Known::get(py)?.default_dict) => {
                Some(context.bind(py).get_item(1)?.cast_into()?)
            }
            _ => None,
        })
    }
}
