//! Filters that write JSON as Python's `json.dumps` does.

use std::fmt::Write;

use brine_jinja::{
    Argument, Arguments, Result, Table, Value, fail, nested, note_difference, spend,
};

use super::unless_undefined;

pub(super) const FILTERS: Table = &[
    ("json", |arguments| {
        unless_undefined(arguments, |arguments| {
            let [value, sort_keys, indent] = arguments.bind(["value", "sort_keys", "indent"])?;
            let writer = Writer::new(&indent, sort_keys.flag(true)?, false)?;
            Ok(Value::Markup(writer.dump(value.value()?)?.into()))
        })
    }),
    // Escapes the characters that are special in HTML.
    ("tojson", |arguments| {
        unless_undefined(arguments, |arguments| {
            let json = dumps(arguments, "val", true)?;
            let escape =
                |json: String, c: char| json.replace(c, &format!("\\u{:04x}", u32::from(c)));
            Ok(['<', '>', '&', '\''].into_iter().fold(json, escape).into())
        })
    }),
];

/// `input` is the name of the first parameter.
pub(in crate::template) fn dumps(
    arguments: Arguments,
    input: &'static str,
    is_ascii: bool,
) -> Result<String> {
    let [value, indent, sort_keys, ascii, separators] =
        arguments.bind([input, "indent", "sort_keys", "ensure_ascii", "separators"])?;
    let mut writer = Writer::new(&indent, sort_keys.flag(false)?, ascii.flag(is_ascii)?)?;
    if separators.non_none().is_some() {
        let [Value::Str(comma), Value::Str(colon)] = &separators.value()?.members()?[..] else {
            return Err(separators.expected("two texts"));
        };
        (writer.comma, writer.colon) = (comma.to_string(), colon.to_string());
    }
    writer.dump(value.value()?)
}

struct Writer {
    out: String,
    /// `None` puts everything on one line.
    indent: Option<String>,
    comma: String,
    colon: String,
    sorts_keys: bool,
    is_ascii: bool,
}

impl Writer {
    fn new(indent: &Argument, sorts_keys: bool, is_ascii: bool) -> Result<Self> {
        let indent = match indent.or(()) {
            Value::None => None,
            Value::Str(text) => Some(text.to_string()),
            _ => {
                let spaces = indent.integer()?.max(0) as usize;
                Some(spend(spaces).map(|()| " ".repeat(spaces))?)
            }
        };
        let comma = if indent.is_some() { "," } else { ", " }.into();
        Ok(Self { out: String::new(), indent, comma, colon: ": ".into(), sorts_keys, is_ascii })
    }

    fn dump(mut self, value: &Value) -> Result<String> {
        self.value(value, 0).map(|()| self.out)
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<()> {
        let (brackets, entries) = match value.defined()? {
            Value::Str(text) | Value::Markup(text) => return self.string(text),
            Value::Dict(dict) => {
                let entries = Vec::from_iter(dict.iter().map(|(key, value)| (Some(key), value)));
                let key = |(key, _): &(Option<Value>, Value)| Ok(key.clone().unwrap_or_default());
                (
                    ["{", "}"],
                    if self.sorts_keys { Value::sorted(entries, false, key)? } else { entries },
                )
            }
            _ if value.is_iterable() => {
                let members = value.peek()?;
                if value.as_sequence().is_none() {
                    note_difference("a lazy sequence, set or view as JSON, which fails in Salt");
                }
                (["[", "]"], members.into_iter().map(|it| (None, it)).collect())
            }
            _ => return scalar(value).map(|text| self.out.push_str(&text)),
        };
        self.out.push_str(brackets[0]);
        for (index, (key, value)) in entries.iter().enumerate() {
            spend(16 + self.comma.len() + self.colon.len())?;
            self.out.push_str(if index == 0 { "" } else { &self.comma });
            self.new_line(depth + 1)?;
            if let Some(key) = key {
                self.string(
                    &key.as_str().map_or_else(|| scalar(key), |text| Ok(text.to_owned()))?,
                )?;
                self.out.push_str(&self.colon);
            }
            nested(|| self.value(value, depth + 1))?;
        }
        if !entries.is_empty() {
            self.new_line(depth)?;
        }
        self.out.push_str(brackets[1]);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) -> Result<()> {
        let Some(indent) = &self.indent else { return Ok(()) };
        spend(indent.len() * depth).map(|()| self.out.extend(["\n", &indent.repeat(depth)]))
    }

    fn string(&mut self, text: &str) -> Result<()> {
        spend(text.len())?;
        for c in serde_json::Value::from(text).to_string().chars() {
            if self.is_ascii && c > '~' {
                c.encode_utf16(&mut [0; 2])
                    .iter()
                    .for_each(|unit| _ = write!(self.out, "\\u{unit:04x}"));
            } else {
                self.out.push(c);
            }
        }
        Ok(())
    }
}

fn scalar(value: &Value) -> Result<String> {
    Ok(match value {
        Value::None => "null".into(),
        Value::Bool(flag) => flag.to_string(),
        Value::Float(_) => value.repr()?.replace("inf", "Infinity").replace("nan", "NaN"),
        Value::Int(_) | Value::Big(_) => value.repr()?,
        _ => fail!("{} cannot be written as JSON here", value.kind()),
    })
}
