//! Python's `str.format`.

use super::spec::Spec;
use super::{converted, take, take_number};
use crate::value::Number;
use crate::{Arguments, Error, Result, Value, fail, text};

struct Formatter<'a> {
    arguments: &'a Arguments,
    /// The index of the next `{}` field, or `None` once an explicitly numbered field has been used.
    next_auto_index: Option<usize>,
    is_markup: bool,
}

pub(crate) fn braces(pattern: &Value, arguments: &Arguments) -> Result {
    let is_markup = matches!(pattern, Value::Markup(_));
    let mut formatter = Formatter { arguments, next_auto_index: Some(0), is_markup };
    Ok(pattern.same_kind(formatter.fill(pattern.as_str().unwrap_or_default(), 0)?))
}

fn malformed() -> Error {
    Error::new("the format has a malformed field; write `{{` and `}}` for the characters")
}

impl Formatter<'_> {
    /// Substitutes the fields in a pattern. A format spec may contain nested fields, at `depth +
    /// 1`.
    fn fill(&mut self, mut rest: &str, depth: usize) -> Result<String> {
        let mut out = String::new();
        while let Some(start) = rest.find(['{', '}']) {
            out.push_str(&rest[..start]);
            let (brace, after) = rest[start..].split_at(1);
            rest = after;
            if take(&mut rest, brace).is_some() {
                out.push_str(brace);
            } else if brace == "{" && depth < 2 {
                out.push_str(&self.field(&mut rest, depth)?);
            } else {
                return Err(malformed());
            }
        }
        Ok(out + rest)
    }

    /// Reads `name!conversion:spec}`.
    fn field(&mut self, rest: &mut &str, depth: usize) -> Result<String> {
        let mut is_in_key = false;
        let end = rest.find(|c| {
            is_in_key = if is_in_key { c != ']' } else { c == '[' };
            !is_in_key && matches!(c, '!' | ':' | '{' | '}')
        });
        let name;
        (name, *rest) = rest.split_at(end.ok_or_else(malformed)?);
        let mut value = self.value(name)?;
        if take(rest, "!").is_some() {
            let conversion = take(rest, "sra").ok_or_else(malformed)?;
            value = converted(&value, conversion)?.into();
        }
        let mut spec = String::new();
        if take(rest, ":").is_some() {
            let mut open = 1;
            let end = rest.find(|c| {
                open += i64::from(c == '{') - i64::from(c == '}');
                open == 0
            });
            let written;
            (written, *rest) = rest.split_at(end.ok_or_else(malformed)?);
            spec = self.fill(written, depth + 1)?;
        }
        take(rest, "}").ok_or_else(malformed)?;
        let formatted = format(&value, &spec)?;
        let is_escaped = self.is_markup && !matches!(value, Value::Markup(_));
        Ok(if is_escaped { text::html_escaped(&formatted) } else { formatted })
    }

    /// Resolves a field name such as `0`, `a.b` or `a[0]`.
    fn value(&mut self, name: &str) -> Result {
        let (first, mut path) = name.split_at(name.find(['.', '[']).unwrap_or(name.len()));
        let place = match (index(first), self.next_auto_index) {
            (_, Some(count)) if first.is_empty() => self.next_auto_index.replace(count + 1),
            (Some(place), _) if !path.is_empty() => Some(place),
            (Some(place), None | Some(0)) => {
                self.next_auto_index = None;
                Some(place)
            }
            (None, _) if !first.is_empty() => None,
            _ => fail!("the format has fields with numbers, and fields without"),
        };
        let given = match place {
            Some(place) => self.arguments.positional.get(place),
            None => self.arguments.named.iter().find(|it| &*it.0 == first).map(|it| &it.1),
        };
        let mut value =
            given.ok_or_else(|| Error::new("the format has a field with no value"))?.clone();
        while let Some(kind) = take(&mut path, ".[") {
            let step;
            (step, path) = match kind {
                '.' => path.split_at(path.find(['.', '[']).unwrap_or(path.len())),
                _ => path.split_once(']').ok_or_else(malformed)?,
            };
            let found = match kind {
                _ if step.is_empty() => return Err(malformed()),
                '.' => value.attribute_or_item(step)?,
                _ => value
                    .item_or_attribute(&index(step).map_or_else(|| step.into(), Value::from))?,
            };
            value = found.unwrap_or_else(|| Value::Undefined("a field of the format".into()));
        }
        if path.is_empty() { Ok(value) } else { Err(malformed()) }
    }
}

fn index(mut text: &str) -> Option<usize> {
    take_number(&mut text).filter(|_| text.is_empty())
}

/// `format(value, spec)`
fn format(value: &Value, written: &str) -> Result<String> {
    if written.is_empty() {
        return value.text().and_then(|text| Spec::default().text(&text));
    }
    let (number, bad) = (Number::of(value), || {
        value.mismatch(format_args!("this format spec does not fit {}", value.kind()))
    });
    let spec = parse(written, number.is_some()).ok_or_else(bad)?;
    let is_plain = spec.sign.is_none() && !spec.is_alternate && spec.grouping.is_none();
    let fits_integer = spec.precision.is_none() && !spec.drops_sign_of_zero;
    match (value.as_str(), number.and_then(Number::whole), spec.kind) {
        (Some(text), _, None | Some('s'))
            if is_plain && !spec.drops_sign_of_zero && spec.align != Some('=') =>
        {
            spec.text(text)
        }
        (.., Some('n')) if spec.grouping.is_some() => Err(bad()),
        (.., Some('b' | 'o' | 'x' | 'X')) if spec.grouping == Some(',') => Err(bad()),
        (_, Some(whole), Some('c')) if is_plain && fits_integer => spec.integer(&whole),
        (_, Some(whole), None | Some('d' | 'n' | 'b' | 'o' | 'x' | 'X')) if fits_integer => {
            spec.integer(&whole)
        }
        (_, None, None | Some('n')) | (.., Some('e' | 'E' | 'f' | 'F' | 'g' | 'G' | '%')) => {
            spec.float(number.ok_or_else(bad)?.to_f64()?)
        }
        _ => Err(bad()),
    }
}

/// `[[fill]align][sign][z][#][0][width][grouping][.precision][kind]`
fn parse(mut rest: &str, is_number: bool) -> Option<Spec> {
    const ALIGNS: &str = "<>^=";
    let rest = &mut rest;
    let fill =
        rest.chars().next().filter(|_| rest.chars().nth(1).is_some_and(|c| ALIGNS.contains(c)));
    *rest = &rest[fill.map_or(0, char::len_utf8)..];
    let (align, sign) = (take(rest, ALIGNS), take(rest, "+- "));
    let (drops_sign_of_zero, is_alternate) = (take(rest, "z").is_some(), take(rest, "#").is_some());
    let zero = if fill.is_none() { take(rest, "0") } else { None };
    let spec = Spec {
        fill: fill.or(zero),
        align: align.or((zero.is_some() && is_number).then_some('=')),
        sign,
        drops_sign_of_zero,
        is_alternate,
        width: take_number(rest).unwrap_or(0),
        grouping: take(rest, ",_"),
        precision: if take(rest, ".").is_some() { Some(take_number(rest)?) } else { None },
        kind: take(rest, "sbcdeEfFgGnoxX%"),
    };
    rest.is_empty().then_some(spec)
}
