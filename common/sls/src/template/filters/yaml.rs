//! Filters that write YAML as PyYAML does, through the same emitter.

use std::collections::HashMap;
use std::rc::Rc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use brine_jinja::text::yaml_double_quoted;
use brine_jinja::{
    Arguments, Dict, Error, Result, Table, Value, fail, nested, note_difference, spend,
};
use brine_runtime::yaml::scalar::is_read_as_text;
use libyaml_safer::{Emitter, Encoding, Event, MappingStyle, ScalarStyle, SequenceStyle};

use super::maps::map_of;
use super::unless_undefined;

pub(super) const FILTERS: Table = &[
    ("yaml", |arguments| {
        unless_undefined(arguments, |arguments| {
            let [value, flow] = arguments.bind(["value", "flow_style"])?;
            let is_flow = (!flow.is_given() || flow.non_none().is_some())
                .then(|| flow.flag(true))
                .transpose()?;
            let style =
                Style { is_flow, is_unicode: true, keeps_ordered: true, ..Style::default() };
            Ok(Value::Markup(style.dump(value.value()?)?.trim().into()))
        })
    }),
    ("dict_to_sls_yaml_params", |arguments| {
        unless_undefined(arguments, |arguments| {
            let caller = arguments.caller();
            let [map, flow] = arguments.bind(["value", "flow_style"])?;
            let maps = map_of(&map)?.iter().map(|entry| Dict::new([entry], false).map(Value::from));
            caller.filter("yaml", &[Value::list(maps.collect::<Result<_>>()?), flow.or(false)])
        })
    }),
    ("yaml_dquote", |arguments| {
        Ok(yaml_double_quoted(&arguments.bind(["text"])?[0].value()?.text()?, true).into())
    }),
    ("yaml_squote", |arguments| {
        Ok(single_quoted(&arguments.bind(["text"])?[0].value()?.text()?).into())
    }),
    ("yaml_encode", |arguments| match arguments.bind(["data"])?[0].value()? {
        Value::Str(text) | Value::Markup(text) => Ok(yaml_double_quoted(text, true).into()),
        other => scalar(other).map(Value::from),
    }),
];

/// `slsutil.serialize`
pub(in crate::template) fn serialize(arguments: Arguments) -> Result {
    let names = [
        "obj",
        "default_flow_style",
        "allow_unicode",
        "indent",
        "width",
        "explicit_start",
        "sort_keys",
    ];
    let [value, flow, unicode, indent, width, start, sort_keys] = arguments.bind(names)?;
    let style = Style {
        is_flow: flow.non_none().map(|flow| flow.flag(false)).transpose()?,
        is_unicode: unicode.flag(false)?,
        indent: indent.integer_or(0)?.try_into().unwrap_or(0),
        width: width.integer_or(0)?.try_into().unwrap_or(-1),
        marks_start: start.flag(false)?,
        keeps_all: !sort_keys.flag(true)?,
        keeps_ordered: false,
    };
    style.dump(value.value()?).map(Value::from)
}

/// Base64 in lines of 76 characters, each with its newline.
pub(in crate::template) fn base64_lines(bytes: &[u8]) -> String {
    bytes.chunks(57).map(|line| BASE64_STANDARD.encode(line) + "\n").collect()
}

/// YAML folds a single line break in quotes, so each run of them gets one more.
fn single_quoted(text: &str) -> String {
    let (mut out, mut after_break) = (String::from('\''), false);
    for c in text.chars() {
        let is_break = matches!(c, '\n' | '\u{85}' | '\u{2028}' | '\u{2029}');
        out.extend((c == '\'' || c == '\n' && !after_break).then_some(c).into_iter().chain([c]));
        after_break = is_break;
    }
    out + "'"
}

fn scalar(value: &Value) -> Result<String> {
    Ok(match value.defined()? {
        Value::None => "null".into(),
        Value::Bool(flag) => flag.to_string(),
        Value::Int(_) | Value::Big(_) => value.repr()?,
        Value::Float(number) => brine_runtime::yaml::scalar::float_text(*number),
        _ => fail!("{} cannot be written as a single value of YAML", value.kind()),
    })
}

#[derive(Default)]
struct Style {
    /// `None` uses flow style only for lists and maps of scalars.
    is_flow: Option<bool>,
    is_unicode: bool,
    /// 0 is the emitter's default, as for the width.
    indent: i32,
    width: i32,
    marks_start: bool,
    /// Which maps keep their order instead of being sorted.
    keeps_ordered: bool,
    keeps_all: bool,
}

/// A value with its maps in output order. A list or map is identified by its address, and is
/// written in full only at its first occurrence.
enum Node {
    Scalar {
        text: String,
        is_plain: bool,
        is_string: bool,
    },
    /// Bytes, as lines of Base64.
    Binary(String),
    Collection {
        address: usize,
        is_map: bool,
        members: Vec<Node>,
    },
    Alias(usize),
}

#[derive(Default)]
struct Anchors {
    /// The collections seen so far, retained so that their addresses are not reused.
    seen: HashMap<usize, Value>,
    names: HashMap<usize, String>,
}

impl Style {
    /// Without the newline at the end.
    fn dump(&self, value: &Value) -> Result<String> {
        let (mut anchors, mut bytes) = (Anchors::default(), Vec::new());
        let root = self.node(value, &mut anchors)?;
        let mut events = vec![
            Event::stream_start(Encoding::Utf8),
            Event::document_start(None, &[], !self.marks_start),
        ];
        self.events(&root, &anchors, &mut events)?;
        let mut emitter = Emitter::new();
        emitter.set_output_string(&mut bytes);
        emitter.set_unicode(self.is_unicode);
        emitter.set_indent(self.indent);
        emitter.set_width(self.width);
        for event in events.into_iter().chain([Event::document_end(true), Event::stream_end()]) {
            emitter.emit(event).map_err(|why| Error::new(format!("cannot write YAML: {why}")))?;
        }
        drop(emitter);
        let text = String::from_utf8_lossy(&bytes);
        Ok(text.strip_suffix("\n...\n").or(text.strip_suffix('\n')).unwrap_or(&text).into())
    }

    fn node(&self, value: &Value, anchors: &mut Anchors) -> Result<Node> {
        spend(size_of::<Event>() + 2 * value.as_str().map_or(0, str::len))?;
        let address = match value {
            Value::Str(text) | Value::Markup(text) => {
                return Ok(Node::Scalar {
                    text: text.to_string(),
                    is_plain: is_read_as_text(text),
                    is_string: true,
                });
            }
            _ if let Some(bytes) = value.as_bytes() => {
                spend(2 * bytes.len())?;
                return Ok(Node::Binary(base64_lines(bytes)));
            }
            _ if value.is_undefined() || !value.is_iterable() => {
                return Ok(Node::Scalar { text: scalar(value)?, is_plain: true, is_string: false });
            }
            Value::List(list) => Rc::as_ptr(list).addr(),
            Value::Tuple(tuple) if !tuple.is_empty() => Rc::as_ptr(tuple).addr(),
            Value::Dict(dict) => Rc::as_ptr(dict).addr(),
            _ if value.as_sequence().is_some() => 0,
            _ => {
                note_difference(
                    "a lazy sequence, set or view as YAML, which Salt does not write as a list",
                );
                0
            }
        };
        if address != 0 && anchors.seen.insert(address, value.clone()).is_some() {
            let name = format!("id{:03}", anchors.names.len() + 1);
            anchors.names.entry(address).or_insert(name);
            return Ok(Node::Alias(address));
        }
        let members =
            value.as_dict().map_or_else(|| value.peek(), |dict| Ok(self.entries(dict)))?;
        let members = nested(|| members.iter().map(|member| self.node(member, anchors)).collect())?;
        Ok(Node::Collection { address, is_map: value.as_dict().is_some(), members })
    }

    /// Alternating keys and values. Keys that cannot be compared keep their order.
    fn entries(&self, dict: &Dict) -> Vec<Value> {
        let sorts = !(self.keeps_all || self.keeps_ordered && dict.is_ordered);
        let sorted = sorts
            .then(|| Value::sorted(dict.iter().collect(), false, |(key, _)| Ok(key.clone())).ok());
        let entries = sorted.flatten().unwrap_or_else(|| dict.iter().collect());
        entries.into_iter().flat_map(|(key, value)| [key, value]).collect()
    }

    fn events(&self, node: &Node, anchors: &Anchors, events: &mut Vec<Event>) -> Result<()> {
        match node {
            Node::Scalar { text, is_plain, is_string } => {
                events.push(Event::scalar(
                    None,
                    None,
                    text,
                    *is_plain,
                    *is_string,
                    ScalarStyle::Plain,
                ));
            }
            Node::Binary(lines) => {
                let tag = Some("tag:yaml.org,2002:binary");
                events.push(Event::scalar(None, tag, lines, false, false, ScalarStyle::Literal));
            }
            Node::Alias(address) => events.push(Event::alias(&anchors.names[address])),
            Node::Collection { address, is_map, members } => {
                let anchor = anchors.names.get(address).map(String::as_str);
                let is_flow = self
                    .is_flow
                    .unwrap_or_else(|| members.iter().all(|it| matches!(it, Node::Scalar { .. })));
                events.push(match (is_map, is_flow) {
                    (true, true) => Event::mapping_start(anchor, None, true, MappingStyle::Flow),
                    (true, false) => Event::mapping_start(anchor, None, true, MappingStyle::Block),
                    (false, true) => Event::sequence_start(anchor, None, true, SequenceStyle::Flow),
                    (false, false) => {
                        Event::sequence_start(anchor, None, true, SequenceStyle::Block)
                    }
                });
                nested(|| {
                    members.iter().try_for_each(|member| self.events(member, anchors, events))
                })?;
                events.push(if *is_map { Event::mapping_end() } else { Event::sequence_end() });
            }
        }
        Ok(())
    }
}
