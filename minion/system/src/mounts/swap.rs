//! Swap devices and files.

use std::fs;

use anyhow::{Context, Result};
use brine_wire::value::{Map, Value, json};

use super::field::unescape;
use super::{Field, device};
use crate::Exec;
use crate::command::SystemCommand;

/// The active swap areas by path, each with its type, size, use and priority.
pub fn all() -> Result<Map> {
    let table = fs::read_to_string("/proc/swaps").context("cannot read /proc/swaps")?;
    let parse = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        [path, kind, size, used, priority] => Some((
            unescape(path),
            json!({"type": kind, "size": size, "used": used, "priority": priority}),
        )),
        _ => None,
    };
    Ok(table.lines().skip(1).filter_map(parse).collect())
}

/// `None` if the area is not active.
pub fn status(ctx: &dyn Exec, name: &str) -> Result<Option<Value>> {
    let (mut all, paths) = (all()?, device::paths(ctx, name)?);
    Ok(paths.iter().find_map(|path| all.remove(&path.to_string_lossy())))
}

/// Activates the area, and returns its status.
pub fn activate(ctx: &dyn Exec, name: &Field, priority: Option<i32>) -> Result<Value> {
    let priority = priority.map(|priority| format!("--priority={priority}"));
    ctx.output(SystemCommand::new("swapon").args(priority).args(["--", name]))?;
    status(ctx, name)?.with_context(|| format!("swapon succeeded, but {name} is not active"))
}

pub fn deactivate(ctx: &dyn Exec, name: &Field) -> Result<()> {
    ctx.output(SystemCommand::new("swapoff").args(["--", name])).map(drop)
}
