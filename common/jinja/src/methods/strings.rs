//! String methods. On markup they return markup, and escape any text that they insert.

use super::Method;
use crate::text::{self, decimal, is_cased, is_letter, is_space};
use crate::{Argument, Arguments, Result, Value, fail, format, spend};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Left,
    Right,
    Both,
}

use Side::{Both, Left, Right};

pub(crate) fn find(name: &str) -> Option<Method> {
    Some(match name {
        "lower" => |it, arguments| convert(it, arguments, str::to_lowercase),
        "upper" => |it, arguments| convert(it, arguments, str::to_uppercase),
        "casefold" => |it, arguments| {
            convert(it, arguments, |text| {
                text.to_lowercase().to_uppercase().chars().flat_map(char::to_lowercase).collect()
            })
        },
        "capitalize" => |it, arguments| convert(it, arguments, capitalize),
        "title" => |it, arguments| convert(it, arguments, title),
        "swapcase" => |it, arguments| convert(it, arguments, swap_case),
        "strip" => |it, arguments| strip(it, arguments, Both),
        "lstrip" => |it, arguments| strip(it, arguments, Left),
        "rstrip" => |it, arguments| strip(it, arguments, Right),
        "center" => |it, arguments| pad(it, arguments, Both),
        "rjust" => |it, arguments| pad(it, arguments, Left),
        "ljust" => |it, arguments| pad(it, arguments, Right),
        "zfill" => zero_fill,
        "expandtabs" => expand_tabs,
        "split" => |it, arguments| split(it, arguments, Left),
        "rsplit" => |it, arguments| split(it, arguments, Right),
        "splitlines" => |it, arguments| {
            let keeps_ends = arguments.bind(["keepends"])?[0].flag(false)?;
            pieces(
                it,
                text::lines(str_of(it))
                    .map(|(line, end)| [line, if keeps_ends { end } else { "" }].concat()),
            )
        },
        "partition" => |it, arguments| partition(it, arguments, Left),
        "rpartition" => |it, arguments| partition(it, arguments, Right),
        "join" => |it, arguments| join(it, &arguments.one()?.members()?),
        "replace" => |it, arguments| {
            let [old, new, count] = arguments.bind(["old", "new", "count"])?;
            let new = if matches!(it, Value::Markup(_)) {
                new.value()?.escaped()?
            } else {
                new.text()?.into()
            };
            Ok(it.same_kind(replace(str_of(it), old.text()?, &new, count.integer_or(-1)?)?))
        },
        "removeprefix" => |it, arguments| {
            Ok(it.same_kind(
                str_of(it)
                    .strip_prefix(arguments.bind(["prefix"])?[0].text()?)
                    .unwrap_or(str_of(it)),
            ))
        },
        "removesuffix" => |it, arguments| {
            Ok(it.same_kind(
                str_of(it)
                    .strip_suffix(arguments.bind(["suffix"])?[0].text()?)
                    .unwrap_or(str_of(it)),
            ))
        },
        "startswith" => |it, arguments| has_affix(it, arguments, Left),
        "endswith" => |it, arguments| has_affix(it, arguments, Right),
        "find" => {
            |it, arguments| Ok(search(it, arguments, Left)?.map_or(Value::Int(-1), Value::from))
        }
        "rfind" => {
            |it, arguments| Ok(search(it, arguments, Right)?.map_or(Value::Int(-1), Value::from))
        }
        "index" => |it, arguments| index(it, arguments, Left),
        "rindex" => |it, arguments| index(it, arguments, Right),
        "count" => |it, arguments| {
            let (part, window) = window(it, arguments)?;
            let part = part.text()?;
            Ok(window.map_or(0, |(_, text)| text.matches(part).count()).into())
        },
        "format" => |it, arguments| format::braces(it, &arguments),
        "format_map" => |it, arguments| {
            let [map] = arguments.clone().bind(["mapping"])?;
            let entries = map.value()?.as_dict().into_iter().flat_map(|dict| dict.iter());
            let named =
                entries.filter_map(|(key, value)| Some((key.as_str()?.into(), value))).collect();
            format::braces(it, &Arguments { positional: Vec::new(), named, ..arguments })
        },
        _ => return predicate(name),
    })
}

fn predicate(name: &str) -> Option<Method> {
    fn test_str(it: &Value, arguments: Arguments, test: impl Fn(&str) -> bool) -> Result {
        spend(str_of(it).len()).and(arguments.bind([])).map(|[]| test(str_of(it)).into())
    }
    fn test_chars(it: &Value, arguments: Arguments, test: fn(char) -> bool) -> Result {
        test_str(it, arguments, |text| !text.is_empty() && text.chars().all(test))
    }
    Some(match name {
        "isalpha" => |it, arguments| test_chars(it, arguments, is_letter),
        "isalnum" => |it, arguments| test_chars(it, arguments, |c| is_letter(c) || c.is_numeric()),
        "isdecimal" => |it, arguments| test_chars(it, arguments, |c| decimal(c).is_some()),
        "isdigit" => |it, arguments| {
            test_chars(it, arguments, |c| {
                decimal(c).is_some()
                    || matches!(c, '²' | '³' | '¹' | '⁰' | '⁴'..='⁹' | '₀'..='₉' | '①'..='⑨')
            })
        },
        "isnumeric" => |it, arguments| test_chars(it, arguments, char::is_numeric),
        "isspace" => |it, arguments| test_chars(it, arguments, is_space),
        "isascii" => |it, arguments| test_str(it, arguments, str::is_ascii),
        "isprintable" => {
            |it, arguments| test_str(it, arguments, |it| it.chars().all(text::is_printable))
        }
        "islower" => {
            |it, arguments| test_str(it, arguments, |text| has_only_case(text, char::is_lowercase))
        }
        "isupper" => {
            |it, arguments| test_str(it, arguments, |text| has_only_case(text, char::is_uppercase))
        }
        "istitle" => |it, arguments| {
            test_str(it, arguments, |text| {
                let words = text.split(|c| !is_cased(c)).filter(|word| !word.is_empty());
                let mut words = words.map(|word| {
                    word.chars().enumerate().all(|(at, c)| (at > 0) == c.is_lowercase())
                });
                words.next().is_some_and(|first| first && words.all(|is_title| is_title))
            })
        },
        "isidentifier" => |it, arguments| {
            test_str(it, arguments, |text| {
                let starts = |c| c == '_' || is_letter(c);
                text.starts_with(starts) && text.chars().all(|c| starts(c) || decimal(c).is_some())
            })
        },
        _ => return None,
    })
}

pub(crate) fn has_only_case(text: &str, case: fn(char) -> bool) -> bool {
    text.contains(case) && text.chars().all(|c| case(c) || !is_cased(c))
}

fn str_of(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn convert(it: &Value, arguments: Arguments, convert: fn(&str) -> String) -> Result {
    arguments.bind([]).map(|[]| it.same_kind(convert(str_of(it))))
}

/// Pairs each character with its lowercase form in context, since that of sigma depends on its
/// neighbours.
fn with_lowercase(text: &str) -> impl Iterator<Item = (char, String)> {
    let mut lower = Vec::from_iter(text.to_lowercase().chars()).into_iter();
    text.chars().map(move |c| (c, lower.by_ref().take(c.to_lowercase().count()).collect()))
}

/// Title-cases each character for which `starts(previous character)` is true, and lowercases the
/// rest.
fn with_capitals(text: &str, starts: fn(Option<char>) -> bool) -> String {
    let (mut out, mut before) = (String::new(), None);
    for (c, lower) in with_lowercase(text) {
        if starts(before.replace(c)) {
            text::push_titlecase(&mut out, c)
        } else {
            out.push_str(&lower)
        }
    }
    out
}

pub(crate) fn capitalize(text: &str) -> String {
    with_capitals(text, |before| before.is_none())
}

fn title(text: &str) -> String {
    with_capitals(text, |before| !before.is_some_and(is_cased))
}

fn swap_case(text: &str) -> String {
    let swap = |(c, lower): (char, String)| match c {
        _ if c.is_uppercase() => lower,
        _ if c.is_lowercase() => c.to_uppercase().collect(),
        _ => c.into(),
    };
    with_lowercase(text).map(swap).collect()
}

pub(crate) fn strip(it: &Value, arguments: Arguments, side: Side) -> Result {
    let [chars] = arguments.bind(["chars"])?;
    let chars = chars.non_none().map(Argument::text).transpose()?;
    spend(chars.map_or(0, |chars| chars.len().saturating_mul(str_of(it).len()) / 64))?;
    let is_stripped = |c| chars.map_or(is_space(c), |chars| chars.contains(c));
    Ok(it.same_kind(match side {
        Left => str_of(it).trim_start_matches(is_stripped),
        Right => str_of(it).trim_end_matches(is_stripped),
        Both => str_of(it).trim_matches(is_stripped),
    }))
}

/// Returns how many characters are needed to pad `text` to `width`, and charges for them.
pub(crate) fn padding_len(text: &str, width: i64) -> Result<usize> {
    let count = (width.max(0) as usize).saturating_sub(text.chars().count());
    spend(count).map(|()| count)
}

pub(crate) fn pad(it: &Value, arguments: Arguments, side: Side) -> Result {
    let [width, fill] = arguments.bind(["width", "fillchar"])?;
    let (width, fill) = (width.integer()?, fill.text_or(" ")?);
    if fill.chars().count() != 1 {
        fail!("`fillchar` must be one character");
    }
    let count = padding_len(str_of(it), width)?;
    let left = match side {
        Left => count,
        Right => 0,
        Both => count / 2 + (count & width as usize & 1),
    };
    Ok(it.same_kind([&fill.repeat(left), str_of(it), &fill.repeat(count - left)].concat()))
}

fn zero_fill(it: &Value, arguments: Arguments) -> Result {
    let zeros = "0".repeat(padding_len(str_of(it), arguments.bind(["width"])?[0].integer()?)?);
    let (sign, digits) = str_of(it).split_at(usize::from(str_of(it).starts_with(['+', '-'])));
    Ok(it.same_kind([sign, &zeros, digits].concat()))
}

fn expand_tabs(it: &Value, arguments: Arguments) -> Result {
    let size = arguments.bind(["tabsize"])?[0].integer_or(8)?.max(0) as usize;
    let (mut out, mut column) = (String::new(), 0_usize);
    for c in str_of(it).chars() {
        let count = if c == '\t' { size - column.checked_rem(size).unwrap_or(0) } else { 1 };
        spend(count)?;
        out.extend(std::iter::repeat_n(if c == '\t' { ' ' } else { c }, count));
        column = if matches!(c, '\n' | '\r') { 0 } else { column + count };
    }
    Ok(it.same_kind(out))
}

fn pieces(it: &Value, pieces: impl Iterator<Item = impl AsRef<str>>) -> Result {
    let piece =
        |text: &str| spend(2 * size_of::<Value>() + text.len()).map(|()| it.same_kind(text));
    pieces.map(|text| piece(text.as_ref())).collect::<Result<_>>().map(Value::list)
}

fn split(it: &Value, arguments: Arguments, from: Side) -> Result {
    let [separator, max_splits] = arguments.bind(["sep", "maxsplit"])?;
    let mut left = usize::try_from(max_splits.integer_or(-1)?).map_or(usize::MAX, |cuts| cuts + 1);
    let all = match separator.non_none().map(Argument::text).transpose()? {
        Some("") => fail!("the separator is empty"),
        Some(separator) if from == Left => pieces(it, str_of(it).splitn(left, separator)),
        Some(separator) => pieces(it, str_of(it).rsplitn(left, separator)),
        None => {
            let mut rest = str_of(it);
            let words = std::iter::from_fn(|| {
                let text = if from == Left {
                    rest.trim_start_matches(is_space)
                } else {
                    rest.trim_end_matches(is_space)
                };
                let cut = if from == Left {
                    text.split_once(is_space)
                } else {
                    text.rsplit_once(is_space).map(|(a, b)| (b, a))
                };
                left = left.saturating_sub(1);
                let word;
                (word, rest) = cut.filter(|_| left > 0).unwrap_or((text, ""));
                (!word.is_empty()).then_some(word)
            });
            pieces(it, words)
        }
    }?;
    if from == Left { Ok(all) } else { all.slice([Value::None, Value::None, Value::Int(-1)]) }
}

fn partition(it: &Value, arguments: Arguments, from: Side) -> Result {
    let [separator] = arguments.bind(["sep"])?;
    let (text, separator) = (str_of(it), separator.text()?);
    let parts =
        match if from == Left { text.split_once(separator) } else { text.rsplit_once(separator) } {
            _ if separator.is_empty() => fail!("the separator is empty"),
            Some((before, after)) => [before, separator, after],
            None if from == Left => [text, "", ""],
            None => ["", "", text],
        };
    spend(text.len()).map(|()| Value::tuple(parts.map(|part| it.same_kind(part))))
}

pub(crate) fn join(separator: &Value, members: &[Value]) -> Result {
    let mut out = String::new();
    for (index, member) in members.iter().enumerate() {
        let text = match (separator, member) {
            (Value::Markup(_), _) => member.escaped()?,
            (_, Value::Str(text) | Value::Markup(text)) => text.clone(),
            _ => {
                return Err(member.mismatch(format_args!(
                    "only text can be joined, and this is {}",
                    member.kind()
                )));
            }
        };
        spend(str_of(separator).len() + text.len())?;
        out.extend([if index == 0 { "" } else { str_of(separator) }, &text]);
    }
    Ok(separator.same_kind(out))
}

/// A negative `count` replaces every occurrence.
pub(crate) fn replace(text: &str, old: &str, new: &str, count: i64) -> Result<String> {
    let count = text.matches(old).take(usize::try_from(count).unwrap_or(usize::MAX)).count();
    spend(count.saturating_mul(new.len())).map(|()| text.replacen(old, new, count))
}

/// The start index and the substring between `start` and `end`. `None` if the start is after the
/// end.
type Window<'a> = Option<(usize, &'a str)>;

/// Binds `(sub, start, end)`.
fn window(it: &Value, arguments: Arguments) -> Result<(Argument, Window<'_>)> {
    let [part, start, end] = arguments.bind(["sub", "start", "end"])?;
    if !start.is_given() && !end.is_given() {
        return Ok((part, Some((0, str_of(it)))));
    }
    let (text, length) = (str_of(it), str_of(it).chars().count() as i64);
    let bound = |bound: &Argument, default| {
        bound
            .or(())
            .as_bound()
            .map(|it| it.map_or(default, |at| if at < 0 { (at + length).max(0) } else { at }))
    };
    let (start, end) = (bound(&start, 0)?, bound(&end, length)?.min(length));
    let offset = |place: i64| text.char_indices().nth(place as usize).map_or(text.len(), |it| it.0);
    Ok((part, (start <= end).then(|| (start as usize, &text[offset(start)..offset(end)]))))
}

fn search(it: &Value, arguments: Arguments, from: Side) -> Result<Option<usize>> {
    let (part, window) = window(it, arguments)?;
    let part = part.text()?;
    Ok(window.and_then(|(start, text)| {
        let offset = if from == Left { text.find(part) } else { text.rfind(part) }?;
        Some(start + text[..offset].chars().count())
    }))
}

fn index(it: &Value, arguments: Arguments, from: Side) -> Result {
    let Some(place) = search(it, arguments, from)? else { fail!("the text does not contain this") };
    Ok(place.into())
}

fn has_affix(it: &Value, arguments: Arguments, side: Side) -> Result {
    let (wanted, window) = window(it, arguments)?;
    let choices =
        wanted.value()?.as_tuple().map_or_else(|| vec![wanted.or(())], |all| all.iter().collect());
    for choice in choices {
        let affix = choice.as_str().ok_or_else(|| wanted.expected("text or a tuple of texts"))?;
        spend(2 + affix.len() / 64)?;
        if window.is_some_and(|(_, text)| {
            if side == Left { text.starts_with(affix) } else { text.ends_with(affix) }
        }) {
            return Ok(true.into());
        }
    }
    Ok(false.into())
}
