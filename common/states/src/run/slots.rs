//! Slots: arguments such as `__slot__:salt:user.info(app).home ~ /bin`, which an execution function
//! supplies just before the state runs.

use anyhow::{Context, Result, bail, ensure};
use brine_wire::value::Value;
use brine_wire::{Argument, Call};

use crate::runtime::Runtime;

const PREFIX: &str = "__slot__:";

/// Without a value for these arguments, a state would act as root or in another directory.
const NEED_A_VALUE: &[&str] = &["bin_env", "cwd", "group", "root", "runas", "user"];

struct Slot<'a> {
    call: Call,
    /// The dotted path of the part of the function's return to use.
    path: Option<&'a str>,
    /// The text after `~`.
    suffix: Option<&'a str>,
}

/// Whether any text in the value is written as a slot.
pub fn has_slot(value: &Value) -> bool {
    match value {
        Value::String(text) => is_slot(text),
        Value::Array(members) => members.iter().any(has_slot),
        Value::Object(entries) => entries.values().any(has_slot),
        _ => false,
    }
}

pub(super) fn is_slot(text: &str) -> bool {
    text.starts_with(PREFIX)
}

/// The functions that an argument's slots call. Fails if a slot is malformed.
pub(super) fn functions(argument: &Value) -> Result<Vec<String>> {
    let mut names = Vec::new();
    if has_slot(argument) {
        replace(&mut argument.clone(), &mut |slot| {
            names.push(slot.call.function);
            Ok(Value::Null)
        })?;
    }
    Ok(names)
}

/// Returns the argument with each slot replaced by its value.
pub(super) fn resolve(argument: &Value, runtime: &dyn Runtime) -> Result<Value> {
    let mut resolved = argument.clone();
    replace(&mut resolved, &mut |slot| {
        slot.evaluate(runtime).with_context(|| format!("the slot of {}", slot.call.function))
    })?;
    Ok(resolved)
}

/// Like [`resolve`], for the argument `name` of a state. In test mode a value may be missing only
/// because an earlier state has not run.
pub(super) fn resolve_named(
    name: &str,
    argument: &Value,
    runtime: &dyn Runtime,
    test: bool,
) -> Result<Value> {
    let resolved = resolve(argument, runtime).with_context(|| format!("in `{name}`"))?;
    let is_empty = resolved.is_null() || resolved == "";
    ensure!(
        test || !(is_empty && has_slot(argument) && NEED_A_VALUE.contains(&name)),
        "the slot in `{name}` has no value"
    );
    Ok(resolved)
}

/// As in Salt, a slot is an argument, an item of it, or a value of a map in either place. Anything
/// deeper is plain text.
fn replace(
    argument: &mut Value,
    value_of: &mut dyn FnMut(Slot<'_>) -> Result<Value>,
) -> Result<()> {
    let items = match argument {
        Value::Array(items) => items.as_mut_slice(),
        one => std::slice::from_mut(one),
    };
    for item in items {
        let places = match item {
            Value::Object(entries) => Vec::from_iter(entries.values_mut()),
            other => vec![other],
        };
        for place in places {
            if let Some(text) = place.as_str().and_then(|text| text.strip_prefix(PREFIX)) {
                let slot = Slot::parse(text).context("a slot is malformed")?;
                *place = value_of(slot)?;
            }
        }
    }
    Ok(())
}

impl<'a> Slot<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        let (function, rest) = text
            .strip_prefix("salt:")
            .and_then(|call| call.split_once('('))
            .context("expected `__slot__:salt:MODULE.FUNCTION(ARGUMENTS)`")?;
        let mut call = Call { function: function.trim().into(), ..Call::default() };
        let rest = read_arguments(rest, &mut call)?;
        let (path, suffix) = rest.split_once('~').map_or((rest, None), |(a, b)| (a, Some(b)));
        let path = match path.trim() {
            "" => None,
            path => Some(path.strip_prefix('.').context("only `.PATH` or `~` can follow `)`")?),
        };
        Ok(Self { call, path, suffix: suffix.map(|text| unquoted(text.trim())) })
    }

    fn evaluate(&self, runtime: &dyn Runtime) -> Result<Value> {
        let mut value = runtime.call(&self.call)?.value;
        if let Some(path) = self.path {
            value = path.split('.').try_fold(&value, brine_matchers::walk).cloned().into();
        }
        match (value, self.suffix) {
            (value, None) => Ok(value),
            (Value::String(text), Some(suffix)) => Ok((text + suffix).into()),
            _ => bail!("its value is not text, so `~` cannot append to it"),
        }
    }
}

/// Adds the arguments up to the closing parenthesis to `call`, and returns the text after it. As in
/// Salt, spaces count only inside quotes.
fn read_arguments<'a>(text: &'a str, call: &mut Call) -> Result<&'a str> {
    let (mut key, mut word, mut is_quoted, mut depth) = (None, String::new(), false, 0_usize);
    let (mut open_quote, mut chars) = (None, text.chars());
    while let Some(next) = chars.next() {
        match (open_quote, next) {
            (Some(quote), '\\') if !chars.as_str().starts_with([quote, '\\']) => word.push(next),
            (_, '\\') => word.extend(chars.next()),
            (Some(quote), _) if next == quote => open_quote = None,
            (Some(_), _) => word.push(next),
            (None, '"' | '\'') => (open_quote, is_quoted) = (Some(next), true),
            (None, '=') if depth == 0 && key.is_none() => key = Some(std::mem::take(&mut word)),
            (None, ',' | ')') if depth == 0 => {
                let word = std::mem::take(&mut word);
                match key.take() {
                    Some(key) => call.kwargs.push((key, keyword_value(word, is_quoted))),
                    None if word.is_empty() && !is_quoted => {}
                    None => call.args.push(Value::from(word).into()),
                }
                if next == ')' {
                    return Ok(chars.as_str());
                }
                is_quoted = false;
            }
            (None, '(' | '[' | '{') => {
                depth += 1;
                word.push(next);
            }
            (None, ')' | ']' | '}') => {
                ensure!(depth > 0, "`{next}` closes nothing");
                depth -= 1;
                word.push(next);
            }
            (None, _) if next.is_whitespace() => {}
            (None, _) => word.push(next),
        }
    }
    bail!("a quote or a bracket is not closed")
}

/// Salt passes every argument as text. A bare `True` or `False` is also valid for a flag here.
fn keyword_value(word: String, is_quoted: bool) -> Argument {
    match word.as_str() {
        "True" | "False" if !is_quoted => {
            Argument { value: (word == "True").into(), typed: Some(word) }
        }
        _ => Value::from(word).into(),
    }
}

fn unquoted(text: &str) -> &str {
    let within = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    within('"').or(within('\'')).unwrap_or(text)
}
