//! `file.lsattr` and `file.chattr`.

use anyhow::ensure;
use brine_runtime::arguments::Rest;
use brine_sls::data;
use brine_system::filesystem::{AbsolutePath, Attributes, Kind, PathLock, SymlinkMode};
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use super::existing;
use crate::exec::functions;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Operator {
    Add,
    Remove,
}

functions! {
    /// Returns the attribute letters of a file, or of the entries of a directory, by path.
    "file.lsattr"(_, path: AbsolutePath) {
        let (found, mut all) = (existing(&path, SymlinkMode::Follow)?, Map::new());
        let letters = |it: Attributes| Value::from_iter(it.to_string().chars().map(String::from));
        if found.kind()? != Some(Kind::Directory) {
            return Ok(Map::from_iter([(path.to_string(), letters(found.attributes()?))]));
        }
        for child in found.children()? {
            let name = child.path().file_name().unwrap_or_default();
            if let Ok(attributes) = child.attributes()
                && !name.as_encoded_bytes().starts_with(b".")
            {
                all.insert(path.join(name).to_string_lossy(), letters(attributes));
            }
        }
        Ok(all)
    }

    /// Adds attributes to the files in its arguments, or removes them.
    "file.chattr"(ctx, args: Rest, operator: Operator, attributes: Attributes) {
        ensure!(!args.0.is_empty(), "give at least one file");
        for argument in &args.0 {
            let path = AbsolutePath::try_from(data::text(argument))?;
            let _lock = PathLock::acquire(ctx, &path, SymlinkMode::Follow)?;
            let file = existing(&path, SymlinkMode::Follow)?;
            file.set_attributes(match operator {
                Operator::Add => file.attributes()?.with(attributes),
                Operator::Remove => file.attributes()?.without(attributes),
            })?;
        }
        Ok(true)
    }
}
