//! Salt's filters that test, convert and rename words.

use brine_jinja::text::is_space;
use brine_jinja::{
    Argument, Arguments, Result, Table, Value, fail, parse_float, parse_whole, spend,
};
use brine_matchers::Pattern;

pub(super) const FILTERS: Table = &[
    ("to_num", |arguments| to_number(&arguments.one()?)),
    ("str_to_num", |arguments| to_number(&arguments.one()?)),
    ("is_hex", |arguments| {
        Ok(arguments.one()?.as_str().and_then(|text| parse_whole(text, 16)).is_some().into())
    }),
    ("contains_whitespace", |arguments| {
        Ok(arguments.bind(["text"])?[0].text()?.contains(is_space).into())
    }),
    ("human_to_bytes", size_in_bytes),
    ("check_whitelist_blacklist", is_allowed),
    ("to_snake_case", snake_case),
    ("to_camelcase", camel_case),
    ("skip", |arguments| arguments.one().map(|_| "".into())),
];

/// A whole or decimal number. Text that is neither stays as it is.
pub(super) fn to_number(value: &Value) -> Result {
    match (value, parse_float(value)?) {
        (Value::Str(text) | Value::Markup(text), float) => {
            Ok(parse_whole(text, 10).or(float.map(Value::from)).unwrap_or_else(|| value.clone()))
        }
        (Value::Float(float), _) => truncated(*float),
        _ => value.plus(&Value::Int(0)),
    }
}

fn truncated(float: f64) -> Result {
    match parse_whole(&format!("{:.0}", float.trunc()), 10) {
        Some(whole) => Ok(whole),
        None => fail!("the number is not finite"),
    }
}

/// As in Salt, a size that cannot be read is 0.
fn size_in_bytes(arguments: Arguments) -> Result {
    let [size, default_unit, metric] = arguments.bind(["size", "default_unit", "handle_metric"])?;
    let size = size.value()?.text()?;
    let size = size.trim_matches(is_space);
    let unit = size.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number = &size[..size.len() - unit.len()];
    let unit = match unit.trim_start_matches(is_space) {
        "" => default_unit.text_or("B")?.to_lowercase(),
        unit => unit.to_lowercase(),
    };
    let (letter, suffix) = unit.split_at_checked(1).unwrap_or_default();
    let (base, power) = match ("bkmgtpezy".find(letter).filter(|_| !letter.is_empty()), suffix) {
        (Some(power @ 1..), "b") if metric.flag(false)? => (1000_u128, power),
        (Some(power), "") | (Some(power @ 1..), "b" | "ib") => (1024, power),
        _ => return Ok(Value::Int(0)),
    };
    let factor = base.pow(power as u32);
    match number.parse::<u128>().ok().and_then(|whole| whole.checked_mul(factor)) {
        Some(bytes) => Ok(parse_whole(&bytes.to_string(), 10).unwrap_or_default()),
        None => truncated(number.parse::<f64>().unwrap_or(0.0) * factor as f64),
    }
}

fn is_allowed(arguments: Arguments) -> Result {
    let [value, allowed, denied] = arguments.bind(["value", "whitelist", "blacklist"])?;
    let (allowed, denied) = (is_listed(&value, &allowed)?, is_listed(&value, &denied)?);
    Ok((allowed != Some(false) && denied != Some(true)).into())
}

/// Whether a glob or a regex of the list matches the whole value. `None` if the list is empty.
fn is_listed(value: &Argument, list: &Argument) -> Result<Option<bool>> {
    let patterns = match list.or(()) {
        empty if !empty.is_true()? => return Ok(None),
        one if one.as_str().is_some() => vec![one],
        all => all.members()?,
    };
    let Some(text) = value.value()?.as_str() else { return Ok(Some(false)) };
    spend(patterns.len() * (32 << 10))?;
    let matches = |pattern: Pattern| matches!(pattern.matches(text), Ok(true));
    Ok(Some(patterns.iter().filter_map(Value::as_str).any(|pattern| {
        matches(Pattern::glob(pattern))
            || Pattern::python_regex(&format!(r"\A{pattern}\Z")).is_ok_and(matches)
    })))
}

/// A word starts at a capital that has a small letter beside it.
fn snake_case(arguments: Arguments) -> Result {
    let chars = Vec::from_iter(arguments.bind(["camel_input"])?[0].text()?.chars());
    let is_small = |at: usize| chars.get(at).is_some_and(|c| c.is_lowercase());
    let mut out = String::new();
    for (at, c) in chars.iter().enumerate() {
        let starts_word = at > 0 && c.is_uppercase() && (is_small(at - 1) || is_small(at + 1));
        out.extend(starts_word.then_some('_').into_iter().chain(c.to_lowercase()));
    }
    Ok(out.into())
}

fn camel_case(arguments: Arguments) -> Result {
    let caller = arguments.caller();
    let [input, upper] = arguments.bind(["snake_input", "uppercamel"])?;
    let mut out = String::new();
    for (index, word) in input.text()?.split('_').enumerate() {
        match index > 0 || upper.flag(false)? {
            true => out.push_str(&caller.filter("capitalize", &[word.into()])?.text()?),
            false => out.push_str(word),
        }
    }
    Ok(out.into())
}
