//! A structure as text: `{'a': [*, *], 'b': (*,)}`.

use pyo3::prelude::*;

use super::node::{Kind, Node};

pub fn print(py: Python<'_>, nodes: &[Node]) -> PyResult<String> {
    let mut text = String::new();
    // The unfinished containers, each with the number of children begun.
    let mut open: Vec<(&Node, usize)> = Vec::new();
    for node in nodes {
        if let Some((parent, begun)) = open.last_mut() {
            if *begun > 0 {
                text += ", ";
            }
            if let Kind::Dict { keys } | Kind::OrderedDict { keys } = &parent.kind {
                text += &format!("{:?}: ", keys.bind(py).get_item(*begun)?);
            }
            *begun += 1;
        }
        text += &opening(py, &node.kind)?;
        open.push((node, 0));
        while let Some(&(last, _)) = open.last().filter(|(last, begun)| last.arity == *begun) {
            text += closing(last);
            open.pop();
        }
    }
    Ok(text)
}

fn opening(py: Python<'_>, kind: &Kind) -> PyResult<String> {
    let name = |class: &Py<PyAny>| class.bind(py).getattr("__name__");
    Ok(match kind {
        Kind::Leaf => "*".into(),
        Kind::Tuple => "(".into(),
        Kind::List => "[".into(),
        Kind::Dict { .. } => "{".into(),
        Kind::OrderedDict { .. } => "OrderedDict({".into(),
        Kind::NamedTuple { class } => format!("{}(", name(class)?),
        Kind::Registered { class, context } if context.is_none(py) => format!("{}(", name(class)?),
        Kind::Registered { class, context } => format!("{}[{:?}](", name(class)?, context.bind(py)),
    })
}

fn closing(node: &Node) -> &'static str {
    match node.kind {
        Kind::Leaf => "",
        Kind::Tuple if node.arity == 1 => ",)",
        Kind::Tuple | Kind::NamedTuple { .. } | Kind::Registered { .. } => ")",
        Kind::List => "]",
        Kind::Dict { .. } => "}",
        Kind::OrderedDict { .. } => "})",
    }
}
