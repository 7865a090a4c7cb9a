//! Finds the device that a path or a tag such as `UUID=...` names.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::Field;
use crate::Exec;
use crate::command::SystemCommand;

const TAGS: [&str; 4] = ["UUID", "LABEL", "PARTUUID", "PARTLABEL"];

/// A way to name a device.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Naming {
    Device,
    Uuid,
    Label,
    PartUuid,
    PartLabel,
}

fn tag(device: &str) -> Option<(&'static str, &str)> {
    let (name, value) = device.split_once('=')?;
    Some((TAGS.into_iter().find(|tag| tag.eq_ignore_ascii_case(name))?, value.trim_matches('"')))
}

/// Whether this names a device or file of this host, unlike `tmpfs` or `//server/share`.
pub fn is_local(device: &str) -> bool {
    tag(device).is_some() || device.starts_with('/') && !device.starts_with("//")
}

/// The real paths of a local device, if it exists. The devices of one btrfs share their tags.
pub fn paths(ctx: &dyn Exec, device: &str) -> Result<Vec<PathBuf>> {
    let found = match tag(device) {
        Some((name, value)) => blkid(ctx, &["-o", "device", "-t", &format!("{name}={value}")])?,
        None if is_local(device) => device.into(),
        None => String::new(),
    };
    Ok(found.lines().filter_map(|path| fs::canonicalize(path).ok()).collect())
}

pub(super) fn tag_value(ctx: &dyn Exec, path: &str, tag: &str) -> Result<Option<String>> {
    Ok(Some(blkid(ctx, &["-o", "value", "-s", tag, "--", path])?).filter(|it| !it.is_empty()))
}

/// The output is empty if nothing matches.
fn blkid(ctx: &dyn Exec, words: &[&str]) -> Result<String> {
    let output = ctx.run(SystemCommand::new("blkid").args(words.iter().copied()))?;
    output.ensure_finished().map(|()| output.stdout)
}

impl Naming {
    /// Names the device in this way.
    pub fn apply(self, ctx: &dyn Exec, device: &Field) -> Result<Field> {
        let wanted = match self {
            Self::Device => None,
            Self::Uuid => Some("UUID"),
            Self::Label => Some("LABEL"),
            Self::PartUuid => Some("PARTUUID"),
            Self::PartLabel => Some("PARTLABEL"),
        };
        if tag(device).map(|(name, _)| name) == wanted {
            return Ok(device.clone());
        }
        let paths = paths(ctx, device)?;
        ensure!(paths.len() == 1, "{device} names {} devices, and not one", paths.len());
        let path = paths[0].to_string_lossy().into_owned();
        let Some(wanted) = wanted else { return path.try_into() };
        let value = tag_value(ctx, &path, wanted)?.unwrap_or_default();
        ensure!(!value.is_empty(), "{device} has no {wanted}");
        format!("{wanted}={value}").try_into()
    }
}
