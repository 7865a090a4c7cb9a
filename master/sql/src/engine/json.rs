//! Prepares cells for SQLite's JSON functions.

use brine_matchers::pair;
use brine_wire::value::{Value, text};

pub(super) fn is_container(json: &str) -> bool {
    json.starts_with(['[', '{'])
}

/// Returns a cell as JSON. Text that is no JSON, such as `n/a` in a column of lists, is a string.
pub(super) fn of_cell(cell: &str) -> String {
    let is_json = is_container(cell.trim_start()) && text::parse(cell).is_ok();
    if is_json { cell.into() } else { Value::from(cell).to_string() }
}

/// Like [`of_cell`], but a list of `{Key, Value}` pairs becomes a map where `path` asks it for a key.
pub(super) fn for_path(cell: &str, path: &str) -> String {
    let Some(mut value) = is_container(cell.trim_start()).then(|| text::parse(cell).ok()).flatten()
    else {
        return Value::from(cell).to_string();
    };
    let mut is_changed = false;
    let mut current = Some(&mut value);
    for step in steps(path) {
        let Some(at) = current else { break };
        current = match step {
            Step::Key(key) => {
                if let Some(members) = at.as_array() {
                    let found = members.iter().filter_map(pair).find(|(name, _)| *name == key);
                    *at = Value::from_iter(found.map(|(name, it)| (name.to_owned(), it.clone())));
                    is_changed = true;
                }
                at.get_mut(key)
            }
            Step::Index(index) => at.as_array_mut().and_then(|members| members.get_mut(index)),
        };
    }
    if is_changed { value.to_string() } else { cell.into() }
}

enum Step<'a> {
    Key(&'a str),
    Index(usize),
}

/// The leading steps of one of SQLite's paths, or a key as `->>` also takes it.
fn steps(path: &str) -> Vec<Step<'_>> {
    let Some(mut rest) = path.strip_prefix('$').or(path.starts_with('[').then_some(path)) else {
        return vec![Step::Key(path)];
    };
    let next = || {
        let step;
        (step, rest) = if let Some(quoted) = rest.strip_prefix(".\"") {
            quoted.split_once('"').map(|(key, rest)| (Step::Key(key), rest))?
        } else if let Some(plain) = rest.strip_prefix('.') {
            let (key, rest) = plain.split_at(plain.find(['.', '[']).unwrap_or(plain.len()));
            (Step::Key(key), rest)
        } else {
            let (index, rest) = rest.strip_prefix('[')?.split_once(']')?;
            (Step::Index(index.parse().ok()?), rest)
        };
        Some(step)
    };
    std::iter::from_fn(next).collect()
}
