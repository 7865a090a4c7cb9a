//! `iter`, `reversed`, `len` and `in`.

use std::rc::Rc;

use super::{Dict, Object, Part, Value};
use crate::{Error, Result, fail, note_difference, spend};

pub(crate) type Items = Box<dyn Iterator<Item = Result>>;

impl Part {
    fn of(self, (key, value): (Value, Value)) -> Value {
        match self {
            Self::Keys => key,
            Self::Values => value,
            Self::Items => Value::tuple([key, value]),
        }
    }
}

fn entries(dict: &Rc<Dict>, part: Part) -> Items {
    let (dict, size) = (dict.clone(), dict.len());
    Box::new((0..).map_while(move |index| match dict.len() == size {
        true => dict.entry_at(index).map(|entry| Ok(part.of(entry))),
        false => Some(Err(Error::new("a map changed its size while it was looped over"))),
    }))
}

impl Value {
    pub fn is_iterable(&self) -> bool {
        use Object::{Group, Iterator, Range, Set, View};
        matches!(
            self,
            Self::Blank
                | Self::Str(_)
                | Self::Markup(_)
                | Self::List(_)
                | Self::Tuple(_)
                | Self::Dict(_)
        ) || matches!(self.as_object(), Some(Range(_) | View(..) | Set(_) | Iterator(_) | Group(_)))
            || self.as_render_object().is_some_and(|object| object.is_loop())
    }

    /// `iter(value)`. Each item is charged for.
    pub fn items(&self) -> Result<Items> {
        let own = self.clone();
        let items: Items = match (self, self.as_object()) {
            (Self::Blank, _) => Box::new(std::iter::empty()),
            (Self::Str(text) | Self::Markup(text), _) => {
                let (text, mut at) = (text.clone(), 0);
                Box::new(std::iter::from_fn(move || {
                    let start = at;
                    at += text[at..].chars().next()?.len_utf8();
                    Some(Ok(text[start..at].into()))
                }))
            }
            (Self::Dict(dict), _) | (_, Some(Object::Set(dict))) => entries(dict, Part::Keys),
            (_, Some(Object::View(part, dict))) => entries(dict, *part),
            (_, Some(&Object::Range(range))) => {
                Box::new((0..).map_while(move |index| Some(Ok(range.get(index)?.into()))))
            }
            (_, Some(Object::Iterator(_))) => {
                Box::new(std::iter::from_fn(move || match own.as_object()? {
                    Object::Iterator(lazy) => lazy.next().transpose(),
                    _ => None,
                }))
            }
            _ if self.as_sequence().is_some() => {
                Box::new((0..).map_while(move |index| own.as_sequence()?.get(index).map(Ok)))
            }
            _ => return Err(self.mismatch(format_args!("{} cannot be looped over", self.kind()))),
        };
        Ok(Box::new(items.map(|item| spend(size_of::<Self>()).and(item))))
    }

    /// `list(value)`
    pub fn members(&self) -> Result<Vec<Self>> {
        self.items()?.collect()
    }

    /// Like [`members`](Self::members), but does not consume a lazy sequence.
    pub fn peek(&self) -> Result<Vec<Self>> {
        match self.as_object() {
            Some(Object::Iterator(lazy)) => lazy.remaining(),
            _ => self.members(),
        }
    }

    /// Returns exactly `count` members, or fails.
    pub(crate) fn unpack(&self, count: usize) -> Result<Vec<Self>> {
        let members = self.items()?.take(count + 1).collect::<Result<Vec<_>>>()?;
        if members.len() != count {
            let side = if members.len() < count { "fewer" } else { "more" };
            fail!("expected {count} values to unpack, and found {side}");
        }
        Ok(members)
    }

    /// The length, if it is known without iterating.
    pub(crate) fn size(&self) -> Option<usize> {
        Some(match (self, self.as_object()) {
            (Self::Blank, _) => 0,
            (Self::Str(text) | Self::Markup(text), _) => text.chars().count(),
            (Self::Dict(dict), _) | (_, Some(Object::Set(dict) | Object::View(_, dict))) => {
                dict.len()
            }
            (_, Some(Object::Range(range))) => range.len() as usize,
            (_, Some(Object::Bytes(bytes))) => bytes.len(),
            _ => self.as_sequence()?.len(),
        })
    }

    /// `len(value)`. Unlike Python's, it counts a lazy sequence.
    pub fn length(&self) -> Result<usize> {
        self.charge_scan()?;
        match self.as_object() {
            Some(Object::Iterator(lazy)) => {
                let length = lazy.remaining()?.len();
                note_difference("the length of a lazy sequence, which fails in Salt");
                Ok(length)
            }
            Some(Object::Render(object)) if let Some(length) = object.length() => length,
            _ => self
                .size()
                .ok_or_else(|| self.mismatch(format_args!("{} has no length", self.kind()))),
        }
    }

    /// `item in self`
    pub fn contains(&self, item: &Self) -> Result<bool> {
        match (self, self.as_object()) {
            (Self::Str(text) | Self::Markup(text), _) => match item.as_str() {
                Some(part) => self.charge_scan().map(|()| text.contains(part)),
                None => Err(item.mismatch(format_args!("text cannot contain {}", item.kind()))),
            },
            (Self::Dict(dict), _)
            | (_, Some(Object::Set(dict) | Object::View(Part::Keys, dict))) => {
                Ok(dict.get(item)?.is_some())
            }
            (_, Some(Object::View(Part::Items, dict))) => {
                match item.as_tuple().map(|it| (it.get(0), it.get(1), it.len())) {
                    Some((Some(key), Some(value), 2)) => {
                        dict.get(&key)?.map_or(Ok(false), |it| it.equals(&value))
                    }
                    _ => Ok(false),
                }
            }
            (_, Some(Object::Host(host))) => Ok(item.as_str().is_some_and(|name| {
                name.contains('.') && host.get(name).is_some_and(|it| !it.is_undefined())
            })),
            _ => Ok(self.position(item)?.is_some()),
        }
    }

    /// The index of the first member that equals `item`.
    pub(crate) fn position(&self, item: &Self) -> Result<Option<usize>> {
        let find = |members: &mut dyn Iterator<Item = Result>| {
            let mut equal = members.map(|member| member?.is_same_or_equal(item)).enumerate();
            equal
                .find_map(|(place, equal)| equal.map(|it| it.then_some(place)).transpose())
                .transpose()
        };
        match self.as_sequence() {
            Some(members) => find(&mut members.iter().map(Ok)),
            None => find(&mut self.items()?),
        }
    }

    /// Charges for scanning a string, which is much cheaper than building it.
    pub(crate) fn charge_scan(&self) -> Result<()> {
        spend(self.as_str().map_or(0, str::len) / 64)
    }
}
