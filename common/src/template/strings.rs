//! The methods of Python's strings, where `minijinja_contrib` lacks them or differs.

use minijinja::value::Tuple;
use minijinja::{State, Value};
use minijinja_contrib::pycompat::unknown_method_callback;

use super::arguments::bind;
use super::containers::{list, own};
use super::error::fault;
use super::{Result, formats};

pub(super) fn call_method(
    state: &mut State<'_, '_>,
    value: &Value,
    name: &str,
    args: &[Value],
) -> Result {
    let text = value.as_str();
    let result = match (name, text) {
        ("split" | "rsplit", Some(text)) => split(state, text, name == "rsplit", args)?,
        ("partition" | "rpartition", Some(text)) => {
            let [separator] = bind(args, ["sep"])?;
            let separator = separator.text()?;
            let (cut, whole) = match name {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            let parts = cut.map_or(whole, |(head, tail)| [head, separator, tail]);
            Tuple::from(parts.map(Value::from)).into()
        }
        ("ljust" | "rjust" | "center" | "zfill", Some(text)) => pad(state, text, name, args)?,
        ("removeprefix", Some(text)) => {
            text.strip_prefix(bind(args, ["prefix"])?[0].text()?).unwrap_or(text).into()
        }
        ("removesuffix", Some(text)) => {
            text.strip_suffix(bind(args, ["suffix"])?[0].text()?).unwrap_or(text).into()
        }
        ("isdigit" | "isdecimal", Some(text)) => {
            (!text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())).into()
        }
        ("find" | "rfind" | "index" | "rindex", Some(text)) => {
            let [part] = bind(args, ["sub"])?;
            let found = if name.starts_with('r') {
                text.rfind(part.text()?)
            } else {
                text.find(part.text()?)
            };
            match found {
                Some(at) => text[..at].chars().count().into(),
                None if name.ends_with("find") => (-1).into(),
                None => return Err(fault("the text has no such part")),
            }
        }
        ("encode" | "decode", Some(_)) => value.clone(),
        ("format", Some(text)) => {
            formats::pay_for_fields(state, text, args)?;
            unknown_method_callback(state, value, name, args)?
        }
        ("splitlines", Some(text)) => {
            state.consume_fuel(text.matches(['\n', '\r']).count() as u64)?;
            unknown_method_callback(state, value, name, args)?
        }
        _ => unknown_method_callback(state, value, name, args)?,
    };
    own(state, result)
}

fn split(state: &State<'_, '_>, text: &str, from_end: bool, args: &[Value]) -> Result {
    let [separator, limit] = bind(args, ["sep", "maxsplit"])?;
    let limit = usize::try_from(limit.integer_or(-1)?).map_or(usize::MAX, |limit| limit + 1);
    let separator = separator.some().map(|separator| separator.text()).transpose()?;
    let cuts = match separator {
        Some(separator) => text.matches(separator).take(limit).count(),
        None => text.split_whitespace().take(limit).count(),
    };
    state.consume_fuel(cuts as u64)?;
    let mut parts: Vec<_> = match separator {
        Some("") => return Err(fault("the separator is empty")),
        Some(separator) if from_end => text.rsplitn(limit, separator).collect(),
        Some(separator) => text.splitn(limit, separator).collect(),
        None => words(text, from_end, limit),
    };
    if from_end {
        parts.reverse();
    }
    list(state, parts.into_iter().map(Value::from))
}

/// At most `limit` parts, of which the last is all that is left.
fn words(mut rest: &str, from_end: bool, limit: usize) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        rest = if from_end { rest.trim_end() } else { rest.trim_start() };
        let cut = match from_end {
            true => rest.rsplit_once(char::is_whitespace).map(|(rest, word)| (word, rest)),
            false => rest.split_once(char::is_whitespace),
        };
        let Some((word, after)) = cut.filter(|_| words.len() + 1 < limit) else { break };
        words.push(word);
        rest = after;
    }
    words.extend(Some(rest).filter(|rest| !rest.is_empty()));
    words
}

pub(super) fn pad(state: &State<'_, '_>, text: &str, method: &str, args: &[Value]) -> Result {
    let [width, fill] = bind(args, ["width", "fillchar"])?;
    let width = width.width_or(80, state)?;
    let missing = width.saturating_sub(text.chars().count());
    let fill = fill.text_or(if method == "zfill" { "0" } else { " " })?;
    if fill.chars().count() != 1 {
        return Err(fault("the fill must be one character"));
    }
    let left = match method {
        "ljust" => 0,
        "center" => missing / 2 + (missing & width & 1),
        _ => missing,
    };
    let (sign, text) =
        text.split_at(usize::from(method == "zfill" && text.starts_with(['-', '+'])));
    Ok([sign, &fill.repeat(left), text, &fill.repeat(missing - left)].concat().into())
}
