//! Python's `%` formatting.

use super::spec::Spec;
use super::{converted, take, take_number};
use crate::value::Number;
use crate::{Error, Result, Value, fail, text};

struct Formatter<'a> {
    rest: &'a str,
    all: &'a Value,
    unused: std::vec::IntoIter<Value>,
    is_markup: bool,
}

pub(crate) fn percent(pattern: &Value, values: &Value) -> Result {
    let unused = values.as_tuple().map_or_else(|| vec![values.clone()], |all| all.iter().collect());
    let (rest, is_markup) =
        (pattern.as_str().unwrap_or_default(), matches!(pattern, Value::Markup(_)));
    let mut formatter = Formatter { rest, all: values, unused: unused.into_iter(), is_markup };
    let mut out = String::new();
    while let Some((plain, field)) = formatter.rest.split_once('%') {
        formatter.rest = field;
        out.extend([plain, &formatter.field()?]);
    }
    // Python treats any subscriptable value as a mapping, whose keys need not all be used.
    let may_be_map = values.as_str().is_none()
        && values.as_tuple().is_none()
        && (values.is_indexed() || values.is_undefined() || values.as_dict().is_some());
    if formatter.unused.len() > 0 && !may_be_map {
        fail!("the format has fewer fields than values");
    }
    Ok(pattern.same_kind(out + formatter.rest))
}

impl Formatter<'_> {
    /// Reads what follows a `%`.
    fn field(&mut self) -> Result<String> {
        if take(&mut self.rest, "%").is_some() {
            return Ok("%".into());
        }
        if self.rest.starts_with('(') {
            self.unused = vec![self.keyed_value()?].into_iter();
        }
        let spec = self.spec()?;
        let value = self.next()?;
        let number = || {
            let problem = || {
                value.mismatch(format_args!(
                    "this field needs a number, and is given {}",
                    value.kind()
                ))
            };
            Number::of(&value).ok_or_else(problem)
        };
        let as_text =
            || Spec { fill: None, align: spec.align.filter(|&it| it == '<').or(Some('>')), ..spec };
        match spec.kind {
            Some('s') if self.is_markup => as_text().text(&value.escaped()?),
            Some(kind @ ('r' | 'a')) if self.is_markup => {
                as_text().text(&text::html_escaped(&converted(&value, kind)?))
            }
            Some(kind @ ('s' | 'r' | 'a')) => as_text().text(&converted(&value, kind)?),
            Some('c') => match value.as_str().filter(|text| text.chars().count() == 1) {
                Some(c) => Spec { precision: None, ..as_text() }.text(c),
                None => as_text().integer(&whole(number()?)?),
            },
            Some('d' | 'i' | 'u') => spec.integer(&number()?.truncated()?),
            Some('o' | 'x' | 'X') => spec.integer(&whole(number()?)?),
            Some('e' | 'E' | 'f' | 'F' | 'g' | 'G') => spec.float(number()?.to_f64()?),
            _ => fail!("the format has a `%` that begins no field; write `%%` for the character"),
        }
    }

    fn keyed_value(&mut self) -> Result {
        let mut depth = 0;
        let end = self.rest.find(|c| {
            depth += i64::from(c == '(') - i64::from(c == ')');
            depth == 0
        });
        let Some(end) = end else { fail!("a key in the format has no `)`") };
        let key = &self.rest[1..end];
        self.rest = &self.rest[end + 1..];
        let map = self
            .all
            .as_dict()
            .ok_or_else(|| self.all.mismatch("a format with keys needs a map"))?;
        map.get_str(key)
            .ok_or_else(|| Error::new("the format has a key that is missing from its map"))
    }

    fn spec(&mut self) -> Result<Spec> {
        let flags = String::from_iter(std::iter::from_fn(|| take(&mut self.rest, "-+ #0")));
        let width = self.count()?.unwrap_or(0);
        let precision = take(&mut self.rest, ".").map(|_| self.count()).transpose()?;
        take(&mut self.rest, "hlL");
        let kind = self.rest.chars().next();
        self.rest = &self.rest[kind.map_or(0, char::len_utf8)..];
        let is_left = flags.contains('-') || width < 0;
        let pads_with_zeros = flags.contains('0') && !is_left;
        Ok(Spec {
            fill: pads_with_zeros.then_some('0'),
            align: if is_left { Some('<') } else { pads_with_zeros.then_some('=') },
            sign: ['+', ' '].into_iter().find(|&sign| flags.contains(sign)),
            is_alternate: flags.contains('#'),
            width: width.unsigned_abs() as usize,
            precision: precision.map(|count| count.unwrap_or(0).max(0) as usize),
            kind,
            ..Spec::default()
        })
    }

    /// Parses a width or precision: digits, or `*` to take the next value.
    fn count(&mut self) -> Result<Option<i64>> {
        if take(&mut self.rest, "*").is_none() {
            return Ok(
                take_number(&mut self.rest).map(|count| count.try_into().unwrap_or(i64::MAX))
            );
        }
        let value = self.next()?;
        value
            .as_i64()
            .map(Some)
            .ok_or_else(|| value.mismatch("`*` in a format needs a whole number"))
    }

    fn next(&mut self) -> Result {
        self.unused.next().ok_or_else(|| Error::new("the format has more fields than values"))
    }
}

fn whole(number: Number<'_>) -> Result<num_bigint::BigInt> {
    number.whole().ok_or_else(|| Error::new("this field needs a whole number"))
}
