//! The native half of firesteel. Each part is a submodule of `firesteel._core`, with its PyO3 glue
//! in a module `python`, apart from its algorithms.

mod checksum;
mod graph;
mod index;
mod launch;
mod lstm;
#[cfg(target_arch = "x86_64")]
mod matmul;
mod prefetch;
mod pytree;
mod snapshot;

use pyo3::prelude::*;

type Register = fn(&Bound<'_, PyModule>) -> PyResult<()>;

#[pymodule]
fn _core(core: &Bound<'_, PyModule>) -> PyResult<()> {
    let parts: [(&str, Register); 7] = [
        ("checksum", checksum::register),
        ("graph", graph::python::register),
        ("index", index::python::register),
        ("launch", launch::python::register),
        ("lstm", lstm::python::register),
        ("pytree", pytree::python::register),
        ("snapshot", snapshot::register),
    ];
    let imported = core.py().import("sys")?.getattr("modules")?;
    for (name, register) in parts {
        let path = format!("firesteel._core.{name}");
        let part = PyModule::new(core.py(), &path)?;
        register(&part)?;
        core.add(name, &part)?;
        // An extension is not a package, so `import firesteel._core.index` looks only here.
        imported.set_item(path, part)?;
    }
    Ok(())
}
