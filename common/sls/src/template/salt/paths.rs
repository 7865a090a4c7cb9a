//! The `file.*` functions that only take paths apart and put them together.

use std::path::PathBuf;

use brine_jinja::{Arguments, Result, Text};

use super::portable::{PortableFunction, function};
use crate::template::filters::text::normal_path;

pub(super) const FUNCTIONS: &[PortableFunction] = &[
    function(
        "file.basename",
        "path!",
        "Returns the part of a path after its last slash.",
        |arguments| Ok(path(arguments)?.rsplit('/').next().unwrap_or_default().into()),
    ),
    function(
        "file.dirname",
        "path!",
        "Returns the part of a path before its last slash.",
        |arguments| {
            let path = path(arguments)?;
            let head = &path[..path.rfind('/').map_or(0, |slash| slash + 1)];
            Ok(Some(head.trim_end_matches('/')).filter(|it| !it.is_empty()).unwrap_or(head).into())
        },
    ),
    function(
        "file.join",
        "args!",
        "Joins path components. An absolute component discards those before it.",
        |arguments| {
            let mut joined = PathBuf::new();
            for part in arguments.only_positional()? {
                joined.push(&*part.defined()?.text()?);
            }
            Ok(joined.to_string_lossy().into_owned().into())
        },
    ),
    function(
        "file.normpath",
        "path!",
        "Returns a path without `.`, `..` and doubled slashes.",
        |arguments| Ok(normal_path(&path(arguments)?).into()),
    ),
];

fn path(arguments: Arguments) -> Result<Text> {
    arguments.bind(["path"])?[0].value()?.defined()?.text()
}
