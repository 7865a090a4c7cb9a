//! `$target` in a hook. A command gets it as a variable, and other arguments get the id in its place.

use anyhow::{Result, ensure};
use brine_wire::value::{Map, Value};
use brine_wire::{Argument, Call};

pub(super) const VARIABLE: &str = "target";

/// Whether any argument has `$target`.
pub(super) fn is_mentioned(call: &Call) -> bool {
    let mut arguments = call.args.iter().chain(call.kwargs.iter().map(|(_, argument)| argument));
    arguments.any(|argument| is_in_value(&argument.value))
}

pub(super) fn is_in_text(text: &str) -> bool {
    split(text).is_some()
}

/// Whether [`fill`] would change the call.
pub(super) fn is_filled(call: &Call) -> bool {
    data_arguments(&mut call.clone()).any(|argument| is_in_value(&argument.value))
}

/// Puts the id in the arguments that are not commands.
pub(super) fn fill(call: &Call, id: &str) -> Result<Call> {
    let mut call = call.clone();
    for argument in data_arguments(&mut call).filter(|it| is_in_value(&it.value)) {
        *argument = fill_value(&argument.value, id)?.into();
    }
    Ok(call)
}

/// The text may become a URL, a path, a pattern or a part of some program's input, so an id that
/// could mean something there is refused.
pub(super) fn fill_text(mut text: &str, id: &str) -> Result<String> {
    let is_plain = id.starts_with(|c: char| c.is_alphanumeric())
        && id.chars().all(|c| c.is_alphanumeric() || "-_./".contains(c))
        && !id.contains("..");
    let mut filled = String::new();
    while let Some((before, after)) = split(text) {
        ensure!(
            is_plain,
            "its id cannot stand for $target outside a command, since it is not made of letters, \
             digits and single `-_./`"
        );
        filled.extend([before, id]);
        text = after;
    }
    Ok(filled + text)
}

/// Adds the variable to the `env` of a call of `cmd.*`.
pub(super) fn add_to_env(call: &mut Call, id: &str) {
    let given = call.kwargs.extract_if(.., |(name, _)| name == "env").next();
    let mut maps = match given.map(|(_, argument)| argument.value) {
        None | Some(Value::Null) => Vec::new(),
        Some(Value::Array(maps)) => maps,
        Some(map) => vec![map],
    };
    maps.push(Value::from_iter([(VARIABLE, id)]));
    call.kwargs.push(("env".into(), Value::Array(maps).into()));
}

/// The arguments that cannot be the text of a command.
fn data_arguments(call: &mut Call) -> impl Iterator<Item = &mut Argument> {
    let function = call.function.as_str();
    let (is_command, is_state) = (function.starts_with("cmd."), function.starts_with("state."));
    let commands = match function {
        "cmd.exec_code" | "cmd.exec_code_all" | "cmd.run_chroot" => 2,
        "cmd.script" | "cmd.script_retcode" => 0,
        _ if is_state => usize::MAX,
        _ => usize::from(is_command),
    };
    let is_data = move |name: &str| match name {
        "cmd" | "code" => false,
        _ => !is_state || name == "pillar",
    };
    let keywords = call.kwargs.iter_mut().filter(move |(name, _)| is_data(name));
    call.args.iter_mut().skip(commands).chain(keywords.map(|(_, argument)| argument))
}

fn is_in_value(value: &Value) -> bool {
    match value {
        Value::String(text) => is_in_text(text),
        Value::Array(members) => members.iter().any(is_in_value),
        Value::Object(entries) => entries.values().any(is_in_value),
        _ => false,
    }
}

fn fill_value(value: &Value, id: &str) -> Result<Value> {
    Ok(match value {
        Value::String(text) => fill_text(text, id)?.into(),
        Value::Array(members) => {
            Value::Array(members.iter().map(|it| fill_value(it, id)).collect::<Result<_>>()?)
        }
        Value::Object(entries) => {
            let entries = entries.iter().map(|(key, it)| Ok((key.clone(), fill_value(it, id)?)));
            entries.collect::<Result<Map>>()?.into()
        }
        other => other.clone(),
    })
}

/// The text before and after the first `$target` or `${target}`.
fn split(text: &str) -> Option<(&str, &str)> {
    let is_end = |rest: &&str| !rest.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_');
    text.match_indices('$').find_map(|(at, _)| {
        let rest = &text[at + 1..];
        let after = rest.strip_prefix("{target}").or(rest.strip_prefix(VARIABLE).filter(is_end))?;
        Some((&text[..at], after))
    })
}
