//! Checks what goes into an `ext_pillar` module and what comes out.

use anyhow::{Result, bail, ensure};
use brine_sls::pillar::ExtPillar;
use brine_wire::value::{Map, Value};

/// Fails if the module could take the id for a path, a glob or a command. A minion chooses its own
/// id, and could otherwise read another's pillar.
pub(crate) fn check_id(id: &str, module: &ExtPillar) -> Result<()> {
    let is_plain = |c: char| c.is_alphanumeric() || "._-@:+,=".contains(c);
    let is_safe = match module.name.as_str() {
        _ if id.contains(['/', '\\']) || id == "." || id == ".." => false,
        "stack" => !id.contains(['*', '?', '[']),
        "cmd_json" | "cmd_yaml" | "cmd_yamlex" if module.arguments.to_string().contains("%s") => {
            id.chars().all(is_plain) && !id.starts_with('-')
        }
        _ => true,
    };
    ensure!(is_safe, "the id {id:?} has characters that are special in a path or a command");
    Ok(())
}

/// The module's data, and the pillar if it was changed, from the pair that the worker returns.
pub(crate) fn read_answer(answer: Value) -> Result<(Map, Option<Map>)> {
    let (data, changed): (Value, Value) = match answer {
        Value::Array(mut pair) if pair.len() == 2 => (pair.remove(0), pair.remove(0)),
        _ => bail!("the worker's answer is not a pair"),
    };
    let changed = changed.as_object().cloned();
    match data {
        Value::Object(data) => Ok((data, changed)),
        Value::Null => Ok((Map::new(), changed)),
        _ => bail!("it must return a map"),
    }
}
