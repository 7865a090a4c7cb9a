//! Keeps the `pillar=` of a rule, a hook or a limited user from becoming code.
//!
//! A template prints it into YAML, where a line break can start a step or an argument that the author
//! never wrote, and an escape can spell a slot. So the files must give the same without those.

use anyhow::{Result, ensure};
use brine_states::CompiledRun;
use brine_wire::value::{Map, Value, text};

use crate::compile_error::CompileError;

const SLOT: &str = "__slot__:";

const LINE_BREAKS: [char; 5] = ['\n', '\r', '\u{85}', '\u{2028}', '\u{2029}'];

/// A template may supply the rest of [`SLOT`], as `{{ name }}:{{ tag }}` does.
const SLOT_PARTS: [&str; 2] = ["__slot", "slot__"];

/// They start an escape and a tag.
const ESCAPES: [char; 2] = ['\\', '!'];

/// `compile` compiles the run again, with another `pillar=`.
pub(crate) fn ensure_data(
    pillar: &Map,
    states: &CompiledRun,
    compile: &dyn Fn(Map) -> Result<CompiledRun>,
) -> Result<()> {
    let (given, steps) = (Value::from(pillar.clone()), low_data(states));
    let refusal = |why: &str| CompileError(vec![why.into()]);
    // The steps if each of these characters were a space.
    let steps_without = |characters: &[char]| {
        let changed = map_texts(&given, &|text| text.replace(characters, " "));
        match changed == given {
            true => Some(steps.clone()),
            false => compile(changed.as_object()?.clone()).ok().map(|it| low_data(&it)),
        }
    };
    let has_own_slots = || {
        slots(&steps) == 0
            || steps_without(&ESCAPES[..]).is_some_and(|it| slots(&it) == slots(&steps))
    };
    let written = text::encode(&given);
    ensure!(
        !SLOT_PARTS.iter().any(|part| written.contains(part)) && has_own_slots(),
        refusal(
            "a text in `pillar` may spell `__slot__:`, which would call a function on the master"
        )
    );
    ensure!(
        steps_without(&LINE_BREAKS[..]).is_some_and(|it| shape(&it) == shape(&steps)),
        refusal(
            "a line break in `pillar` changes the steps or their arguments; print the value with \
             the filter `json`"
        )
    );
    Ok(())
}

fn low_data(states: &CompiledRun) -> Value {
    Value::Array(states.chunks().map(|chunk| chunk.to_low_data()).collect())
}

fn slots(value: &Value) -> usize {
    text::encode(value).matches(SLOT).count()
}

/// The value without the white space and the escaped line breaks in its texts.
fn shape(value: &Value) -> Value {
    map_texts(value, &|text| String::from_iter(text.replace("\\n", "").split_whitespace()))
}

/// Changes every text, keys included.
fn map_texts(value: &Value, change: &dyn Fn(&str) -> String) -> Value {
    match value {
        Value::String(text) => change(text).into(),
        Value::Array(items) => Value::Array(items.iter().map(|it| map_texts(it, change)).collect()),
        Value::Object(entries) => {
            let mut map = Map::new();
            for (key, value) in entries {
                let key = if key.is_text() { change(key.as_str()).into() } else { key.clone() };
                map.insert(key, map_texts(value, change));
            }
            map.into()
        }
        other => other.clone(),
    }
}
