//! Python's `pprint.pformat`: `repr` with sorted maps, broken into lines where it is too wide.

use crate::text::{self, is_space};
use crate::{Dict, Result, Value, nested, spend};

const WIDTH: usize = 80;

pub(super) fn pprint(value: &Value) -> Result<String> {
    let mut out = String::new();
    write(&mut out, &with_sorted_maps(value)?, Margins { indent: 0, after: 0 }, true).map(|()| out)
}

fn with_sorted_maps(value: &Value) -> Result {
    let members =
        || value.items()?.map(|member| with_sorted_maps(&member?)).collect::<Result<Vec<_>>>();
    nested(|| match value {
        Value::List(_) => members().map(Value::list),
        Value::Tuple(_) => members().map(Value::tuple),
        Value::Dict(dict) => {
            let entries = dict.iter().map(|(key, value)| Ok((key, with_sorted_maps(&value)?)));
            let entries = Value::sorted(entries.collect::<Result<_>>()?, false, |(key, _)| {
                Ok(sort_key(key))
            })?;
            Value::from(Dict::new(entries, dict.is_ordered)?).charged()
        }
        _ => Ok(value.clone()),
    })
}

/// Orders keys by type name first, as Python does for keys that cannot be compared.
fn sort_key(key: &Value) -> Value {
    let rank = match key {
        Value::None => 0,
        Value::Str(_) | Value::Markup(_) => 2,
        Value::Tuple(_) => 3,
        _ => 1,
    };
    Value::tuple([Value::Int(rank), key.clone()])
}

/// The columns used before a value, and those reserved after its last line.
#[derive(Clone, Copy)]
struct Margins {
    indent: usize,
    after: usize,
}

impl Margins {
    fn fits(self, text: &str) -> bool {
        self.indent + text.chars().count() + self.after <= WIDTH
    }

    fn new_line(self, out: &mut String) -> Result<()> {
        spend(self.indent).map(|()| out.extend(["\n", &" ".repeat(self.indent)]))
    }
}

fn write(out: &mut String, value: &Value, margins: Margins, is_outermost: bool) -> Result<()> {
    let whole = value.repr()?;
    let [open, close] = match value {
        Value::Str(text) if !margins.fits(&whole) && !text.is_empty() => {
            return write_text(out, text, margins, is_outermost);
        }
        Value::List(_) if !margins.fits(&whole) => ["[", "]"],
        Value::Tuple(all) if !margins.fits(&whole) => {
            ["(", if all.len() == 1 { ",)" } else { ")" }]
        }
        Value::Dict(_) if !margins.fits(&whole) => ["{", "}"],
        _ => {
            out.push_str(&whole);
            return Ok(());
        }
    };
    out.push_str(open);
    let members = value.members()?;
    for (index, member) in members.iter().enumerate() {
        let after = if index + 1 == members.len() { margins.after + close.len() } else { 1 };
        let (mut margins, mut member) =
            (Margins { indent: margins.indent + 1, after }, member.clone());
        if index > 0 {
            out.push(',');
            margins.new_line(out)?;
        }
        if let Value::Dict(dict) = value {
            let key = member.repr()? + ": ";
            out.push_str(&key);
            (margins.indent, member) =
                (margins.indent + key.chars().count(), dict.get(&member)?.unwrap_or_default());
        }
        nested(|| write(out, &member, margins, false))?;
    }
    out.push_str(close);
    Ok(())
}

/// Writes a long string as several adjacent literals, split at line breaks and then after spaces.
fn write_text(out: &mut String, text: &str, margins: Margins, is_outermost: bool) -> Result<()> {
    let bracket = usize::from(is_outermost);
    let margins = Margins { indent: margins.indent + bracket, after: margins.after + bracket };
    let quoted = |text: &str| Value::from(text).repr();
    let (mut pieces, mut start, mut at) = (Vec::new(), 0, 0);
    let margins_up_to =
        |end| if end == text.len() { margins } else { Margins { after: 0, ..margins } };
    for (line, end) in text::lines(text) {
        let line_end = at + line.len() + end.len();
        let fits = margins_up_to(line_end).fits(&quoted(&text[at..line_end])?);
        while !fits && at < line_end {
            let rest = text[at..line_end]
                .trim_start_matches(|c| !is_space(c))
                .trim_start_matches(is_space);
            let word_end = line_end - rest.len();
            if start < at && !margins_up_to(word_end).fits(&quoted(&text[start..word_end])?) {
                pieces.push(quoted(&text[std::mem::replace(&mut start, at)..at])?);
            }
            at = word_end;
        }
        pieces.push(quoted(&text[start..line_end])?);
        (start, at) = (line_end, line_end);
    }
    let has_brackets = is_outermost && pieces.len() > 1;
    out.extend(has_brackets.then_some('('));
    for (index, piece) in pieces.iter().enumerate() {
        if index > 0 {
            margins.new_line(out)?;
        }
        out.push_str(piece);
    }
    out.extend(has_brackets.then_some(')'));
    Ok(())
}
