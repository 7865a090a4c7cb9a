//! Finds installed packages by the names of their metadata directories, which is a thousand times
//! faster than starting pip.

use std::fs;
use std::path::Path;

use super::{Packages, Pip, normalize};

/// The packages that pip installed in `directory`. `pip install --target` leaves the metadata of
/// older versions behind, so the last one written counts.
pub fn packages_in(directory: &Path) -> Packages {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut found = Vec::from_iter(entries.filter_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        let stem = name.strip_suffix(".dist-info").or_else(|| name.strip_suffix(".egg-info"))?;
        // pip writes RECORD last.
        let last =
            if name.ends_with(".dist-info") { entry.path().join("RECORD") } else { entry.path() };
        let mut parts = stem.split('-');
        let package = (normalize(parts.next()?), parts.next()?.to_owned());
        Some((last.metadata().ok()?.modified().ok()?, package))
    }));
    found.sort();
    found.into_iter().map(|(_, package)| package).collect()
}

impl Pip<'_> {
    /// Some of the installed packages, found without running pip: those of a virtual environment.
    pub fn quick_list(&self) -> Packages {
        let find = || {
            let root = self.program.parent()?.parent()?;
            let is_shadowed = self.environment.iter().any(|(name, _)| name == "PYTHONPATH");
            if is_shadowed || !root.join("pyvenv.cfg").is_file() {
                return None;
            }
            // After an upgrade of the host's Python, the directory of the old one is not in use.
            let python = root.join("bin/python").canonicalize().ok()?;
            Some(packages_in(&root.join("lib").join(python.file_name()?).join("site-packages")))
        };
        find().unwrap_or_default()
    }
}
