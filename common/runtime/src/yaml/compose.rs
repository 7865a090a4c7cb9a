//! Builds the node tree from parser events, handling tags, anchors, merge keys and their limits.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use brine_wire::limits;
use brine_wire::value::{Key, Value};
use libyaml_safer::{EventData, ScalarStyle};

use super::events::Events;
use super::{Content, MapEntry, Node, Position, YamlError, binary, scalar};

/// The limit on the total expanded size of a document's aliases.
const ALIASED_BYTES: usize = 64 << 20;

/// The estimated size of a value in memory, without its text.
const NODE_BYTES: usize = 64;

pub(super) const TOO_DEEP: &str = "nested deeper than the limit";

const STANDARD_TAGS: &str = "tag:yaml.org,2002:";

/// Reads the one document in `text`, marking its nodes with `file`.
pub fn compose(text: &str, file: usize) -> Result<Node, YamlError> {
    let mut composer =
        Composer { events: Events::new(text, file), anchors: HashMap::new(), aliased: 0 };
    let mut root = None;
    loop {
        match composer.events.next()? {
            (EventData::DocumentStart { .. }, at) if root.is_some() => {
                return Err(at.error("a second document starts here, and only one is allowed"));
            }
            (EventData::DocumentStart { .. }, _) => {
                root = composer.node(0, &mut Size::default())?
            }
            (EventData::StreamEnd, at) => {
                let content = Content::Scalar(Value::Null);
                return Ok(root.unwrap_or(Node { at, content, written: None }));
            }
            _ => {}
        }
    }
}

struct Composer<'a> {
    events: Events<'a>,
    anchors: HashMap<String, (Node, Size)>,
    aliased: usize,
}

/// How large a node is with its aliases expanded.
#[derive(Clone, Copy, Default)]
struct Size {
    bytes: usize,
    levels: usize,
}

impl Composer<'_> {
    /// The next node inside `depth` lists and maps, or `None` at the end of the innermost.
    fn node(&mut self, depth: usize, parent: &mut Size) -> Result<Option<Node>, YamlError> {
        let (event, at) = self.events.next()?;
        let mut size = Size { bytes: NODE_BYTES, levels: 0 };
        let container = |content| Node { at, content, written: None };
        let (anchor, node) = match event {
            EventData::Alias { anchor } => {
                let node;
                (node, size) = self.alias(&anchor, at)?;
                check_depth(depth + size.levels, at)?;
                (None, node)
            }
            EventData::Scalar { anchor, tag, value, style, .. } => {
                size.bytes += value.len();
                (anchor, read_scalar(value, tag.as_deref(), style == ScalarStyle::Plain, at)?)
            }
            EventData::SequenceStart { anchor, tag, .. } => {
                check_tag(tag.as_deref(), &["seq"], at)?;
                (
                    anchor,
                    container(Content::List(Arc::new(self.members(depth + 1, at, &mut size)?))),
                )
            }
            EventData::MappingStart { anchor, tag, .. } => {
                check_tag(tag.as_deref(), &["map", "omap"], at)?;
                let members = self.members(depth + 1, at, &mut size)?;
                (anchor, container(Content::Map(Arc::new(pair_up(members)?))))
            }
            _ => return Ok(None),
        };
        if let Some(anchor) = anchor {
            self.anchors.insert(anchor, (node.clone(), size));
        }
        parent.bytes += size.bytes;
        parent.levels = parent.levels.max(size.levels);
        Ok(Some(node))
    }

    fn members(
        &mut self,
        depth: usize,
        at: Position,
        size: &mut Size,
    ) -> Result<Vec<Node>, YamlError> {
        check_depth(depth, at)?;
        let mut members = Vec::new();
        while let Some(member) = self.node(depth, size)? {
            members.push(member);
        }
        size.levels += 1;
        Ok(members)
    }

    fn alias(&mut self, anchor: &str, at: Position) -> Result<(Node, Size), YamlError> {
        let (node, size) = self.anchors.get(anchor).ok_or_else(|| {
            at.error("this alias names no anchor before it; quote text that starts with `*`")
        })?;
        self.aliased += size.bytes;
        if self.aliased > ALIASED_BYTES {
            let limit = ALIASED_BYTES >> 20;
            return Err(at.error(format!("aliases expand to more than the limit of {limit} MiB")));
        }
        Ok((Node { at, ..node.clone() }, *size))
    }
}

fn check_depth(depth: usize, at: Position) -> Result<(), YamlError> {
    if depth > limits::DEPTH {
        return Err(at.error(format!("{TOO_DEEP} of {} levels", limits::DEPTH)));
    }
    Ok(())
}

/// Gives the short name of a standard tag that is `allowed`, or `None` if there is no tag.
fn check_tag<'a>(
    tag: Option<&'a str>,
    allowed: &[&str],
    at: Position,
) -> Result<Option<&'a str>, YamlError> {
    let Some(tag) = tag.filter(|&tag| tag != "!") else { return Ok(None) };
    match tag.strip_prefix(STANDARD_TAGS).filter(|name| allowed.contains(name)) {
        Some(name) => Ok(Some(name)),
        None => Err(at.error("this tag is not supported here; quote text that starts with `!`")),
    }
}

fn read_scalar(
    text: String,
    tag: Option<&str>,
    plain: bool,
    at: Position,
) -> Result<Node, YamlError> {
    let allowed = ["str", "python/unicode", "timestamp", "null", "bool", "int", "float", "binary"];
    let value = match check_tag(tag, &allowed, at)? {
        // A merge key keeps its `written` text, which distinguishes it from a quoted `<<`.
        None if plain && text == "<<" => Some(text.as_str().into()),
        None if plain => scalar::resolve(&text),
        None | Some("str" | "python/unicode" | "timestamp") => None,
        Some("binary") => {
            let bytes = binary::decode_base64(&text);
            let bytes = bytes.ok_or_else(|| at.error("this is not a valid !!binary"))?;
            let content = Content::Scalar(binary::to_text(bytes).into());
            return Ok(Node { at, content, written: None });
        }
        Some(tag) => {
            let value = convert(&text, tag);
            Some(value.ok_or_else(|| at.error(format!("this is not a valid !!{tag}")))?)
        }
    };
    Ok(match value {
        Some(value) => Node { at, content: Content::Scalar(value), written: Some(text) },
        None => Node { at, content: Content::Scalar(text.into()), written: None },
    })
}

fn convert(text: &str, tag: &str) -> Option<Value> {
    let resolved = scalar::resolve(text);
    match tag {
        "bool" => resolved.filter(Value::is_boolean),
        "int" => {
            resolved.filter(Value::is_integer).or_else(|| text.parse::<i64>().ok().map(Value::from))
        }
        "float" => {
            let number = resolved.and_then(|value| value.as_f64()).or_else(|| text.parse().ok());
            number.map(Value::from)
        }
        _ => Some(Value::Null),
    }
}

/// Builds a map from alternating keys and values. Entries from `<<` come first, and the map's own
/// keys override them.
fn pair_up(members: Vec<Node>) -> Result<Vec<MapEntry>, YamlError> {
    let (mut own, mut merged) = (Vec::with_capacity(members.len() / 2), Vec::new());
    let mut members = members.into_iter();
    while let Some((key, value)) = members.next().zip(members.next()) {
        let name = match &key.content {
            _ if key.written.as_deref() == Some("<<") => {
                merge(&value, &mut merged)?;
                continue;
            }
            Content::Scalar(value) => Key::of(value.clone()),
            _ => None,
        };
        let name = name.ok_or_else(|| key.at.error("a list or a map cannot be a key"))?;
        own.push(MapEntry { name, key, value });
    }
    let names = unique_names(&own, "is repeated")?;
    merged.retain(|entry| !names.contains(entry.name.as_str()));
    unique_names(&merged, "comes from two merged maps")?;
    own.splice(..0, merged);
    Ok(own)
}

fn merge(value: &Node, merged: &mut Vec<MapEntry>) -> Result<(), YamlError> {
    let maps = match &value.content {
        Content::List(maps) => maps.as_slice(),
        _ => std::slice::from_ref(value),
    };
    for map in maps.iter().rev() {
        let Content::Map(entries) = &map.content else {
            return Err(map.at.error("`<<` takes a map or a list of maps"));
        };
        merged.extend_from_slice(entries);
    }
    Ok(())
}

fn unique_names<'a>(entries: &'a [MapEntry], problem: &str) -> Result<HashSet<&'a str>, YamlError> {
    let mut names = HashSet::with_capacity(entries.len());
    match entries.iter().find(|entry| !names.insert(entry.name.as_str())) {
        Some(entry) => Err(entry.key.at.error(format!("the key `{}` {problem}", entry.name))),
        None => Ok(names),
    }
}
