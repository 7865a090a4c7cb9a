//! Converts values to text.

use std::fmt::Write;

use super::{Dict, Object, Part, Value};
use crate::{Result, Text, fail, nested, note_difference, spend, text};

/// How strings inside a map are quoted.
#[derive(Clone, Copy, PartialEq)]
enum QuoteStyle {
    Python,
    /// YAML would read `\n` in Python's single quotes as two characters, so Salt uses double
    /// quotes.
    Yaml,
}

impl Value {
    /// `str(value)`
    pub fn text(&self) -> Result<Text> {
        self.text_for(QuoteStyle::Python)
    }

    /// What `{{ value }}` writes.
    pub(crate) fn printed(&self) -> Result<Text> {
        if let Self::Dict(dict) = self {
            dict.iter().try_for_each(|(_, value)| value.usable().map(drop))?;
        }
        self.text_for(QuoteStyle::Yaml)
    }

    /// `repr(value)`
    pub fn repr(&self) -> Result<String> {
        let mut out = String::new();
        write(&mut out, self, QuoteStyle::Python).map(|()| out)
    }

    fn text_for(&self, style: QuoteStyle) -> Result<Text> {
        Ok(match self.usable()? {
            Self::Str(text) | Self::Markup(text) => text.clone(),
            Self::Blank => "".into(),
            _ if let Some((_, output)) = self.as_module() => {
                spend(output.len()).map(|()| output.into())?
            }
            _ => {
                let mut out = String::new();
                write(&mut out, self, style)?;
                out.into()
            }
        })
    }
}

fn write(out: &mut String, value: &Value, style: QuoteStyle) -> Result<()> {
    spend(16 + value.as_str().map_or(0, str::len))?;
    match value {
        Value::Undefined(_) | Value::Blank => out.push_str("Undefined"),
        Value::None => out.push_str("None"),
        Value::Bool(flag) => out.push_str(if *flag { "True" } else { "False" }),
        Value::Int(number) => _ = write!(out, "{number}"),
        Value::Big(number) => {
            spend(number.bits() as usize).map(|()| _ = write!(out, "{number}"))?
        }
        Value::Float(number) => out.push_str(&text::float(*number)),
        Value::Str(text) => text::push_quoted(out, text),
        Value::Markup(html) => {
            out.push_str("Markup(");
            text::push_quoted(out, html);
            out.push(')');
        }
        Value::List(_) => members(out, value, ["[", "]"], style)?,
        Value::Tuple(all) => {
            members(out, value, ["(", if all.len() == 1 { ",)" } else { ")" }], style)?
        }
        Value::Dict(dict) => {
            entries(out, dict, style)?;
            if dict.is_ordered && style == QuoteStyle::Python {
                note_difference("an ordered map as text, where Salt prints `OrderedDict(...)`");
            }
        }
        Value::Object(object) => write_object(out, value, object, style)?,
    }
    Ok(())
}

fn write_object(out: &mut String, value: &Value, object: &Object, style: QuoteStyle) -> Result<()> {
    let mut within = |brackets| members(out, value, brackets, QuoteStyle::Python);
    match object {
        Object::View(Part::Keys, _) => within(["dict_keys([", "])"])?,
        Object::View(Part::Values, _) => within(["dict_values([", "])"])?,
        Object::View(Part::Items, _) => within(["dict_items([", "])"])?,
        Object::Set(keys) => within(if keys.is_empty() { ["set(", ")"] } else { ["{", "}"] })?,
        Object::Group(_) => members(out, value, ["(", ")"], style)?,
        Object::Iterator(_) => {
            members(out, value, ["[", "]"], style)?;
            note_difference("a lazy sequence as text, where Salt prints its address");
        }
        Object::Range(range) => {
            let step = if range.step == 1 { String::new() } else { format!(", {}", range.step) };
            _ = write!(out, "range({}, {}{step})", range.start, range.stop);
        }
        Object::Namespace(variables) => {
            out.push_str("<Namespace ");
            entries(out, variables, QuoteStyle::Python)?;
            out.push('>');
        }
        Object::Bytes(bytes) => spend(4 * bytes.len()).map(|()| write_bytes(out, bytes))?,
        Object::Method(..) => {
            fail!("a method cannot be printed; call it, or write `map['name']` for a key")
        }
        _ => fail!("{} cannot be printed", object.kind()),
    }
    Ok(())
}

fn write_bytes(out: &mut String, bytes: &[u8]) {
    let quote = if bytes.contains(&b'\'') && !bytes.contains(&b'"') { b'"' } else { b'\'' };
    out.extend(['b', quote.into()]);
    for &byte in bytes {
        match byte {
            b'"' | b'\'' if byte != quote => out.push(byte.into()),
            _ => out.extend(byte.escape_ascii().map(char::from)),
        }
    }
    out.push(quote.into());
}

fn members(
    out: &mut String,
    all: &Value,
    [open, close]: [&str; 2],
    style: QuoteStyle,
) -> Result<()> {
    out.push_str(open);
    for (index, member) in all.peek()?.iter().enumerate() {
        out.push_str(if index == 0 { "" } else { ", " });
        nested(|| write(out, member, style))?;
    }
    out.push_str(close);
    Ok(())
}

fn entries(out: &mut String, dict: &Dict, style: QuoteStyle) -> Result<()> {
    out.push('{');
    for (index, (key, value)) in dict.iter().enumerate() {
        out.push_str(if index == 0 { "" } else { ", " });
        nested(|| write(out, &key, QuoteStyle::Python))?;
        out.push_str(": ");
        match value
            .as_str()
            .filter(|it| style == QuoteStyle::Yaml && it.contains(['\n', '\r', '\t']))
        {
            Some(lines) => spend(lines.len())
                .map(|()| out.push_str(&text::yaml_double_quoted(lines, false)))?,
            None => nested(|| write(out, &value, style))?,
        }
    }
    out.push('}');
    Ok(())
}
