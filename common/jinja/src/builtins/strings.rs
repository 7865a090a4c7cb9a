//! String filters.

use std::fmt::Write;

use super::{Table, pprint, wrap};
use crate::methods::strings::{self, Side};
use crate::text::{self, is_space};
use crate::value::{Object, Part};
use crate::{Arguments, Dict, Result, Value, fail, format, spend};

pub(super) const FILTERS: Table = &[
    ("string", |arguments| arguments.one()?.stringified()),
    ("pprint", |arguments| pprint::pprint(&arguments.one()?).map(Value::from)),
    ("lower", |arguments| convert(arguments, str::to_lowercase)),
    ("upper", |arguments| convert(arguments, str::to_uppercase)),
    ("capitalize", |arguments| convert(arguments, strings::capitalize)),
    ("title", |arguments| Ok(title(&arguments.one()?.text()?).into())),
    ("trim", |mut arguments| {
        strings::strip(&arguments.shift("value")?.stringified()?, arguments, Side::Both)
    }),
    ("center", |mut arguments| {
        let text = arguments.shift("value")?.stringified()?;
        if arguments.positional.is_empty() && arguments.named.is_empty() {
            arguments.positional.push(Value::Int(80));
        }
        strings::pad(&text, arguments, Side::Both)
    }),
    ("replace", replace),
    ("format", |mut arguments| {
        let pattern = arguments.shift("value")?.stringified()?;
        let values = match (arguments.positional.is_empty(), arguments.named.is_empty()) {
            (_, true) => Value::tuple(arguments.positional),
            (true, _) => {
                Dict::new(arguments.named.into_iter().map(|(name, it)| (name.into(), it)), false)?
                    .into()
            }
            _ => fail!("`format` takes values by position or by name, and not both"),
        };
        format::percent(&pattern, &values)
    }),
    ("indent", indent),
    ("truncate", truncate),
    ("wordwrap", wrap::filter),
    ("wordcount", |arguments| {
        let is_gap = |c: char| c != '_' && !text::is_letter(c) && !c.is_numeric();
        Ok(arguments.one()?.text()?.split(is_gap).filter(|word| !word.is_empty()).count().into())
    }),
    ("safe", |arguments| Ok(Value::Markup(arguments.one()?.text()?))),
    ("escape", |arguments| Ok(Value::Markup(arguments.one()?.escaped()?))),
    ("e", |arguments| Ok(Value::Markup(arguments.one()?.escaped()?))),
    ("forceescape", |arguments| {
        Ok(Value::Markup(text::html_escaped(&arguments.one()?.text()?).into()))
    }),
    ("xmlattr", xml_attributes),
    ("urlencode", |arguments| url_encode(&arguments.one()?).map(Value::from)),
];

fn convert(arguments: Arguments, convert: fn(&str) -> String) -> Result {
    let value = arguments.one()?;
    Ok(value.same_kind(convert(&value.text()?)))
}

/// The `title` filter. Unlike the method, it starts a word only after a space, a hyphen or an
/// opening bracket.
fn title(text: &str) -> String {
    let words = text.split_inclusive(|c| is_space(c) || "-({[<".contains(c));
    let cased = words.flat_map(|word| {
        let (first, rest) = word.split_at(word.chars().next().map_or(0, char::len_utf8));
        [first.to_uppercase(), rest.to_lowercase()]
    });
    cased.collect()
}

fn replace(arguments: Arguments) -> Result {
    let autoescape = arguments.autoescape;
    let [text, old, new, count] = arguments.bind(["s", "old", "new", "count"])?;
    let (text, old, new) = (text.take()?, old.take()?, new.take()?);
    let count = count.non_none().map_or(Ok(-1), |count| count.integer())?;
    if autoescape && [&text, &old, &new].iter().any(|it| matches!(it, Value::Markup(_))) {
        return Ok(Value::Markup(
            strings::replace(&text.escaped()?, &old.text()?, &new.escaped()?, count)?.into(),
        ));
    }
    strings::replace(&text.text()?, &old.text()?, &new.text()?, count).map(Value::from)
}

fn indent(arguments: Arguments) -> Result {
    let [input, width, first, blank] = arguments.bind(["s", "width", "first", "blank"])?;
    let margin = match width.or(()).as_str() {
        Some(margin) => margin.to_owned(),
        None => " ".repeat(strings::padding_len("", width.integer_or(4)?)?),
    };
    let (first, blank) = (first.flag(false)?, blank.flag(false)?);
    let mut out = String::new();
    for (index, (line, _)) in text::lines(&[input.text()?, "\n"].concat()).enumerate() {
        spend(margin.len())?;
        let is_indented = if index == 0 { first } else { blank || !line.is_empty() };
        out.extend([
            if index == 0 { "" } else { "\n" },
            if is_indented { &margin } else { "" },
            line,
        ]);
    }
    Ok(input.value()?.same_kind(out))
}

fn truncate(arguments: Arguments) -> Result {
    let [input, length, kill_words, end, leeway] =
        arguments.bind(["s", "length", "killwords", "end", "leeway"])?;
    let (length, end) = (length.integer_or(255)?, end.or("..."));
    let (room, leeway) = (
        length.saturating_sub(end.length()? as i64),
        leeway.non_none().map_or(Ok(5), |it| it.integer())?,
    );
    if room < 0 || leeway < 0 {
        fail!("`length` must be at least that of `end`, and `leeway` at least 0");
    } else if input.value()?.length()? as i64 <= length.saturating_add(leeway) {
        return input.take();
    }
    let kept = String::from_iter(input.text()?.chars().take(room as usize));
    let words = kept.rsplit_once(' ').map_or(&*kept, |(words, _)| words);
    input.value()?.same_kind(if kill_words.flag(false)? { &kept } else { words }).plus(&end)
}

fn xml_attributes(arguments: Arguments) -> Result {
    let autoescape = arguments.autoescape;
    let ([map, space], mut out) = (arguments.bind(["d", "autospace"])?, String::new());
    for (key, value) in map.value()?.as_dict().ok_or_else(|| map.expected("a map"))?.iter() {
        if value.is_undefined() || matches!(value, Value::None) {
            continue;
        } else if key
            .as_str()
            .is_none_or(|name| name.contains(|c| " \t\n\r\x0b\x0c/>=".contains(c)))
        {
            fail!("a key cannot be the name of an XML attribute");
        }
        let attribute = format!("{}=\"{}\"", key.escaped()?, value.escaped()?);
        spend(attribute.len())?;
        out.extend([if out.is_empty() && !space.flag(true)? { "" } else { " " }, &attribute]);
    }
    Ok(if autoescape { Value::Markup(out.into()) } else { out.into() })
}

/// Encodes a string as a URL path, and a map or a list of pairs as a query string.
fn url_encode(value: &Value) -> Result<String> {
    let pairs = match value {
        Value::Dict(dict) => Object::View(Part::Items, dict.clone()).into(),
        _ if value.as_str().is_some() || !value.is_iterable() => {
            return percent_encode(value, false);
        }
        _ => value.clone(),
    };
    let parameter = |pair: Result| {
        let pair = pair?.unpack(2)?;
        Ok(format!("{}={}", percent_encode(&pair[0], true)?, percent_encode(&pair[1], true)?))
    };
    Ok(pairs.items()?.map(parameter).collect::<Result<Vec<_>>>()?.join("&"))
}

fn percent_encode(value: &Value, is_query: bool) -> Result<String> {
    let (text, mut out) = (value.text()?, String::new());
    spend(3 * text.len())?;
    for byte in text.bytes() {
        match byte {
            b' ' if is_query => out.push('+'),
            b'/' if !is_query => out.push('/'),
            _ if byte.is_ascii_alphanumeric() || b"_.-~".contains(&byte) => out.push(byte.into()),
            _ => _ = write!(out, "%{byte:02X}"),
        }
    }
    Ok(out)
}
