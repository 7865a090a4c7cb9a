//! Reads the `tgt`, `arg` and `kwarg` that Salt takes in steps, in Python and over HTTP.

use std::collections::HashSet;

use anyhow::{Result, bail};
use brine_matchers::{TargetKind, TargetSpec};
use brine_runtime::arguments;
use brine_wire::value::{Map, Value};
use brine_wire::{Argument, Call};

pub fn target_spec(targets: &[String], kind: TargetKind) -> Result<TargetSpec> {
    Ok(match kind {
        TargetKind::List if targets.len() > 1 && targets.iter().any(|id| id.contains(',')) => {
            bail!("an id in `tgt` has a comma")
        }
        TargetKind::List => TargetSpec::new(kind, targets.join(",")),
        TargetKind::Compound => TargetSpec::new(kind, targets.join(" ")),
        _ if targets.len() == 1 => TargetSpec::new(kind, targets.concat()),
        _ => bail!("a list of targets needs tgt_type='list'"),
    })
}

/// As in Salt, `arg` may also hold keywords, as `NAME=VALUE` or in a map that has `__kwarg__`.
pub fn call(function: String, arg: Vec<Value>, kwarg: Option<Map>) -> Call {
    let (mut call, mut keywords) = (Call { function, ..Call::default() }, Vec::new());
    let named =
        |map: Map| map.into_iter().map(|(name, it)| (String::from(name), Argument::from(it)));
    for value in arg {
        match value {
            Value::Object(map) if map.contains_key("__kwarg__") => keywords.extend(named(map)),
            Value::String(word) => {
                match arguments::parse("", std::slice::from_ref(&word)).kwargs.pop() {
                    Some(keyword) => keywords.push(keyword),
                    None => call.args.push(Value::from(word).into()),
                }
            }
            other => call.args.push(other.into()),
        }
    }
    keywords.extend(named(kwarg.unwrap_or_default()));
    // The last of a repeated keyword counts.
    let mut names = HashSet::from(["__kwarg__".to_owned()]);
    call.kwargs.extend(keywords.into_iter().rev().filter(|(name, _)| names.insert(name.clone())));
    call.kwargs.reverse();
    call
}
