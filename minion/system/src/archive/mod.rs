//! Lists and extracts tar and zip archives.
//!
//! An archive is read twice. [`Archive::list`] rejects one that is damaged or unsafe, before
//! [`Destination::extract`] writes anything.

mod decompress;
mod destination;
mod listing;
mod options;
mod read;
mod transform;

use std::fs::File;

use anyhow::{Result, bail};
use brine_runtime::{python, storage};
use brine_sls::tree::Content;
use brine_wire::value::Value;
use serde::Deserialize;

use crate::Exec;
use crate::filesystem::copy_content;

pub use destination::{Destination, Survey};
pub use listing::{EntryKind, Listing};
pub use options::Options;

const TAR_EXTENSIONS: &str =
    "tar tar.gz tgz tar.bz2 tbz2 tbz tar.xz txz tar.lzma tlz tar.lz tar.zst tzst";

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Tar,
    Zip,
}

impl Format {
    /// Chooses the format by the extension of a path or URL.
    pub fn guess(address: &str) -> Result<Self> {
        let address = address.to_lowercase();
        let names = [&*address, address.split(['?', '#']).next().unwrap_or_default()];
        let has = |extension: &str| names.iter().any(|it| it.ends_with(&format!(".{extension}")));
        if TAR_EXTENSIONS.split(' ').any(has) {
            Ok(Self::Tar)
        } else if has("zip") {
            Ok(Self::Zip)
        } else if has("rar") {
            bail!("rar archives are not supported")
        } else {
            bail!("the source's name does not show its format; set `archive_format` to tar or zip")
        }
    }
}

pub struct Archive<'a> {
    ctx: &'a dyn Exec,
    file: File,
    options: &'a Options,
}

impl<'a> Archive<'a> {
    pub fn new(ctx: &'a dyn Exec, content: Content, options: &'a Options) -> Result<Self> {
        let file = match content {
            Content::File(file) => file,
            bytes => {
                storage::private_dir(ctx.data_dir())?;
                let mut file = tempfile::tempfile_in(ctx.data_dir())?;
                copy_content(&bytes, &mut file).map(|()| file)?
            }
        };
        Ok(Self { ctx, file, options })
    }
}

/// The `trim_output` argument: how many names of files to report.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "Value")]
pub struct TrimOutput(pub Option<usize>);

impl TryFrom<Value> for TrimOutput {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let count = match value.as_bool() {
            Some(trims) => Ok(if trims { 100 } else { 0 }),
            None => python::text(&value).parse(),
        };
        let count = count.or(Err("expected true, false or a number of lines"))?;
        Ok(Self(Some(count).filter(|count| *count > 0)))
    }
}
