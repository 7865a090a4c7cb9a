//! Merges a pillar from its files' data, which all minions share. Merging copies no values, so a
//! file that is included many times is in memory once.

use std::collections::HashSet;
use std::sync::Arc;

use brine_wire::limits::DEPTH;
use brine_wire::value::{Key, Map, Value, text};
use indexmap::IndexMap;
use indexmap::map::Entry;

use super::PillarError;
use super::rules::Merging;
use crate::tree::MAX_BYTES;

/// The most keys merged for one pillar. Bounds the time.
const MAX_STEPS: usize = 200_000_000;

/// A stack's size is first checked after this many steps, and again each time the count has grown
/// by a quarter.
const UNCHECKED_STEPS: usize = 100_000;

type Result<T> = std::result::Result<T, PillarError>;

/// An unmerged pillar. Nesting matters: if one member of a stack replaces a map, the later members
/// do not merge with that map, but the stack's result still merges with the layers below it.
pub(super) enum Layer {
    /// A map, or null.
    Data(Arc<Value>),
    /// Nests the layer under a path of keys, unless it is empty.
    Under(Vec<Key>, Box<Layer>),
    /// Each layer overrides the earlier ones, as [`Merging`] says.
    Stack(Vec<Layer>),
}

/// A merged value that borrows from the files' data.
pub(super) enum Node<'a> {
    Shared(&'a Value),
    Merged(Box<Entries<'a>>),
    /// The items of several lists.
    Joined(Vec<&'a Value>),
}

type Entries<'a> = IndexMap<&'a Key, Node<'a>>;

/// Merges layers, and counts the steps taken.
struct Merger {
    merging: Merging,
    steps: usize,
}

/// Merges a stack into a map. The size check is approximate, so the result may slightly exceed the
/// limit.
pub(super) fn merge(stack: &[Layer], merging: Merging) -> Result<Node<'_>> {
    let merged = Merger { merging, steps: 0 }.stack(stack)?;
    merged.check_limits().map(|()| merged)
}

impl Merger {
    fn layer<'a>(&mut self, layer: &'a Layer) -> Result<Node<'a>> {
        Ok(match layer {
            Layer::Data(data) => Node::Shared(data),
            Layer::Stack(layers) => self.stack(layers)?,
            Layer::Under(keys, layer) => match self.layer(layer)? {
                empty if empty.is_empty() => empty,
                node => keys.iter().rfold(node, |node, key| Node::of([(key, node)].into())),
            },
        })
    }

    fn stack<'a>(&mut self, layers: &'a [Layer]) -> Result<Node<'a>> {
        let (mut base, start) = (Node::of(Entries::new()), self.steps);
        let mut next_check = UNCHECKED_STEPS;
        for layer in layers {
            match self.layer(layer)? {
                over if over.is_empty() => {}
                over if base.is_empty() => base = over,
                over => self.overlay(&mut base, over),
            }
            if self.steps > MAX_STEPS {
                let why = format!("the pillar's includes merge over {MAX_STEPS} keys");
                return Err(PillarError::General(why));
            }
            let steps = self.steps - start;
            if steps >= next_check {
                base.check_limits()?;
                next_check = steps + steps / 4;
            }
        }
        Ok(base)
    }

    fn overlay<'a>(&mut self, base: &mut Node<'a>, over: Node<'a>) {
        let is_same =
            matches!((&*base, &over), (Node::Shared(a), Node::Shared(b)) if std::ptr::eq(*a, *b));
        if !is_same
            && self.merging.joins_lists()
            && let Some((items, more)) = base.items().zip(over.items())
        {
            *base = self.join(items, more);
            return;
        }
        if is_same || !base.is_map() || !over.is_map() {
            *base = over;
            return;
        }
        if let Node::Shared(Value::Object(own)) = *base {
            self.steps += own.len();
            *base = Node::of(own.iter().map(|(key, it)| (key, Node::Shared(it))).collect());
        }
        let Node::Merged(entries) = base else { return };
        let overlay_entry = |(key, node)| {
            self.steps += 1;
            match entries.entry(key) {
                Entry::Occupied(old) if self.merging.is_recursive() => {
                    self.overlay(old.into_mut(), node)
                }
                Entry::Occupied(mut old) => _ = old.insert(node),
                Entry::Vacant(place) => _ = place.insert(node),
            }
        };
        match over {
            Node::Merged(over) => over.into_iter().for_each(overlay_entry),
            Node::Shared(over) => {
                let over = over.as_object().into_iter().flatten();
                over.map(|(key, it)| (key, Node::Shared(it))).for_each(overlay_entry)
            }
            Node::Joined(_) => {}
        }
    }

    /// Appends the items of `more` that are not in `items`.
    fn join<'a>(&mut self, mut items: Vec<&'a Value>, mut more: Vec<&'a Value>) -> Node<'a> {
        let texts = HashSet::<&str>::from_iter(items.iter().filter_map(|item| item.as_str()));
        self.steps += items.len() + more.len();
        more.retain(|item| match item.as_str() {
            Some(text) => !texts.contains(text),
            None => {
                self.steps += items.len();
                // Past the limit the merge fails, so the search is skipped.
                self.steps > MAX_STEPS || !items.contains(item)
            }
        });
        items.append(&mut more);
        Node::Joined(items)
    }
}

impl<'a> Node<'a> {
    fn of(entries: Entries<'a>) -> Self {
        Self::Merged(entries.into())
    }

    fn is_map(&self) -> bool {
        matches!(self, Self::Merged(_) | Self::Shared(Value::Object(_)))
    }

    /// `None` unless it is a list.
    fn items(&self) -> Option<Vec<&'a Value>> {
        match *self {
            Self::Shared(Value::Array(items)) => Some(items.iter().collect()),
            Self::Joined(ref items) => Some(items.clone()),
            _ => None,
        }
    }

    fn is_empty(&self) -> bool {
        match self {
            Self::Shared(value) => value.as_object().is_none_or(Map::is_empty),
            Self::Merged(entries) => entries.is_empty(),
            Self::Joined(items) => items.is_empty(),
        }
    }

    pub(super) fn has(&self, key: &str) -> bool {
        match self {
            Self::Shared(value) => value.get(key).is_some(),
            Self::Merged(entries) => entries.contains_key(&Key::from(key)),
            Self::Joined(_) => false,
        }
    }

    pub(super) fn to_map(&self) -> Map {
        let value = |node: &Self| match node {
            Self::Shared(value) => Value::clone(value),
            Self::Joined(items) => items.iter().copied().cloned().collect(),
            merged => merged.to_map().into(),
        };
        match self {
            Self::Shared(whole) => whole.as_object().cloned().unwrap_or_default(),
            Self::Merged(entries) => entries.iter().map(|(key, it)| (*key, value(it))).collect(),
            Self::Joined(_) => Map::new(),
        }
    }

    /// Appends what [`text::encode`] gives for the value.
    pub(super) fn encode(&self, json: &mut String) {
        let entries = match self {
            Self::Shared(value) => return json.push_str(&text::encode(value)),
            Self::Joined(items) => {
                return json.push_str(&text::encode(&items.iter().copied().cloned().collect()));
            }
            Self::Merged(entries) => entries,
        };
        json.push('{');
        for (index, (key, node)) in entries.iter().enumerate() {
            json.extend((index > 0).then_some(','));
            let entry = text::encode_map([(*key, &Value::Null)]);
            json.push_str(&entry["{".len()..entry.len() - "null}".len()]);
            node.encode(json);
        }
        json.push('}');
    }

    fn check_limits(&self) -> Result<()> {
        SizeBudget(MAX_BYTES).node(self, DEPTH)
    }
}

/// The remaining bytes of JSON. It ignores commas and escapes, and counts one digit per number.
struct SizeBudget(usize);

impl SizeBudget {
    fn node(&mut self, node: &Node<'_>, levels: usize) -> Result<()> {
        match node {
            Node::Shared(value) => self.value(value, levels),
            Node::Joined(items) => {
                let levels = one_deeper(levels)?;
                items.iter().try_for_each(|item| self.value(item, levels))
            }
            Node::Merged(entries) => {
                let levels = one_deeper(levels)?;
                entries.iter().try_for_each(|(key, node)| {
                    self.take(key.len() + r#""":"#.len())?;
                    self.node(node, levels)
                })
            }
        }
    }

    fn value(&mut self, value: &Value, levels: usize) -> Result<()> {
        match value {
            Value::String(text) => self.take(text.len() + r#""""#.len()),
            Value::Array(members) => {
                let levels = one_deeper(levels)?;
                self.take("[]".len())?;
                members.iter().try_for_each(|member| self.value(member, levels))
            }
            Value::Object(entries) => {
                let levels = one_deeper(levels)?;
                self.take("{}".len())?;
                entries.iter().try_for_each(|(key, value)| {
                    self.take(key.len() + r#""":"#.len())?;
                    self.value(value, levels)
                })
            }
            _ => self.take("0".len()),
        }
    }

    fn take(&mut self, bytes: usize) -> Result<()> {
        self.0 = self.0.checked_sub(bytes).ok_or_else(PillarError::too_large)?;
        Ok(())
    }
}

fn one_deeper(levels: usize) -> Result<usize> {
    levels.checked_sub(1).ok_or_else(|| {
        PillarError::General(format!(
            "the pillar is nested deeper than the limit of {DEPTH} levels"
        ))
    })
}

#[cfg(test)]
mod tests {
    use brine_wire::value::json;

    use super::*;

    #[test]
    fn a_map_that_is_replaced_within_a_stack_still_merges_with_what_lies_under_the_stack() {
        let data = |value| Layer::Data(Arc::new(value));
        let inner = [json!({"a": 1}), json!(null), json!({"b": {}, "a": {"y": 2}})].map(data);
        let keyed = Layer::Under(vec!["a".into(), 80.into()], data(json!({"z": 3})).into());
        let stack = [data(json!({"a": {"x": 1}, "b": 1})), Layer::Stack(inner.into()), keyed];
        let (merged, mut json) = (merge(&stack, Merging::default()).unwrap(), String::new());
        merged.encode(&mut json);
        assert_eq!(json, r#"{"a":{"x":1,"y":2,"80" :{"z":3}},"b":{}}"#);
        assert_eq!(json, text::encode_map(&merged.to_map()));
    }
}
