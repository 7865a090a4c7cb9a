//! `==`, `<`, `is` and sorting.

use std::cmp::Ordering;
use std::rc::Rc;

use super::{Dict, List, Number, Object, Part, Value};
use crate::syntax::tree::Comparison;
use crate::{Result, nested, spend};

impl Value {
    pub fn equals(&self, other: &Self) -> Result<bool> {
        spend(2)?;
        if let (Some(own), Some(text)) = (self.as_str(), other.as_str()) {
            return Ok(own.len() == text.len() && self.charge_scan().map(|()| own == text)?);
        }
        if let (Some(own), Some(other)) = (Number::of(self), Number::of(other)) {
            return Ok(own.compare(&other) == Some(Ordering::Equal));
        }
        match (self.usable()?, other.usable()?) {
            (Self::List(own), Self::List(other)) => same_members(own, other),
            (Self::Dict(own), Self::Dict(other)) => nested(|| same_entries(own, other)),
            _ if let (Some(own), Some(other)) = (self.as_tuple(), other.as_tuple()) => {
                same_members(own, other)
            }
            _ if self.is_set_like() && other.is_set_like() => {
                Ok(self.size() == other.size() && self.is_subset(other)?)
            }
            _ if let (Some(Object::Range(a)), Some(Object::Range(b))) =
                (self.as_object(), other.as_object()) =>
            {
                Ok(a.len() == b.len() && [0, 1].map(|at| a.get(at)) == [0, 1].map(|at| b.get(at)))
            }
            _ if self.as_bytes().is_some() => Ok(self.as_bytes() == other.as_bytes()),
            _ => Ok(self.is_same(other)),
        }
    }

    /// `self is other`. Equal numbers and texts count as one object.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::None, Self::None) | (Self::Blank, Self::Blank) => true,
            (Self::Bool(a), Self::Bool(b)) => a == b,
            (Self::Int(a), Self::Int(b)) => a == b,
            (Self::Big(a), Self::Big(b)) => a == b,
            (Self::Float(a), Self::Float(b)) => a.to_bits() == b.to_bits(),
            (Self::Str(a), Self::Str(b)) | (Self::Markup(a), Self::Markup(b)) => a == b,
            (Self::List(a), Self::List(b)) | (Self::Tuple(a), Self::Tuple(b)) => Rc::ptr_eq(a, b),
            (Self::Dict(a), Self::Dict(b)) => Rc::ptr_eq(a, b),
            (Self::Object(a), Self::Object(b)) => Rc::ptr_eq(a, b),
            _ => false,
        }
    }

    /// The equality that containers use for their members: identity first, then `==`.
    pub fn is_same_or_equal(&self, other: &Self) -> Result<bool> {
        let is_shortcut = matches!(self, Self::Float(_) | Self::List(_) | Self::Dict(_));
        if is_shortcut && self.is_same(other) { Ok(true) } else { self.equals(other) }
    }

    pub(crate) fn is_set_like(&self) -> bool {
        matches!(self.as_object(), Some(Object::Set(_) | Object::View(Part::Keys | Part::Items, _)))
    }

    pub(crate) fn is_subset(&self, other: &Self) -> Result<bool> {
        self.items()?.try_fold(true, |so_far, member| Ok(so_far && other.contains(&member?)?))
    }

    /// `None` if neither is less and they are not equal either, as with NaN or two sets.
    ///
    /// Unlike Python, it orders a list against a tuple: a grain that is a tuple on the minion is a
    /// list on the master.
    pub(crate) fn order(&self, other: &Self) -> Result<Option<Ordering>> {
        spend(2)?;
        if let (Some(own), Some(text)) = (self.as_str(), other.as_str()) {
            return self.charge_scan().map(|()| Some(own.cmp(text)));
        }
        if let (Some(own), Some(other)) = (Number::of(self), Number::of(other)) {
            return Ok(own.compare(&other));
        }
        if self.as_tuple().is_some() && matches!(other, Self::List(_))
            || other.as_tuple().is_some() && matches!(self, Self::List(_))
        {
            crate::note_difference("ordering a list against a tuple, which fails in Salt");
        }
        if let (Some(own), Some(other)) = (self.as_sequence(), other.as_sequence()) {
            return nested(|| match first_difference(own, other)? {
                Some((own, other)) => own.order(&other),
                None => Ok(Some(own.len().cmp(&other.len()))),
            });
        }
        if self.is_set_like() && other.is_set_like() {
            let by_size = self.size().cmp(&other.size());
            let (smaller, larger) = if by_size.is_le() { (self, other) } else { (other, self) };
            return Ok(smaller.is_subset(larger)?.then_some(by_size));
        }
        let problem = format!("{} and {} cannot be ordered", self.defined()?.kind(), other.kind());
        Err(other.mismatch(problem))
    }

    pub fn is_less(&self, other: &Self) -> Result<bool> {
        self.satisfies(Comparison::Less, other)
    }

    pub(crate) fn satisfies(&self, comparison: Comparison, other: &Self) -> Result<bool> {
        let ordered = |holds: fn(Ordering) -> bool| Ok(self.order(other)?.is_some_and(holds));
        match comparison {
            Comparison::Equal => self.equals(other),
            Comparison::NotEqual => self.equals(other).map(|equal| !equal),
            Comparison::Less => ordered(Ordering::is_lt),
            Comparison::LessOrEqual => ordered(Ordering::is_le),
            Comparison::Greater => ordered(Ordering::is_gt),
            Comparison::GreaterOrEqual => ordered(Ordering::is_ge),
            Comparison::In => other.contains(self),
            Comparison::NotIn => other.contains(self).map(|found| !found),
        }
    }

    /// `sorted(items, key=key, reverse=is_reversed)`
    pub fn sorted<T>(
        items: Vec<T>,
        is_reversed: bool,
        key: impl Fn(&T) -> Result,
    ) -> Result<Vec<T>> {
        let mut keyed =
            items.into_iter().map(|item| Ok((key(&item)?, item))).collect::<Result<Vec<_>>>()?;
        // Reversing twice keeps equal items in their order.
        if is_reversed {
            keyed.reverse();
        }
        let sorted = merge_sort(keyed)?.into_iter().map(|(_, item)| item);
        Ok(if is_reversed { sorted.rev().collect() } else { sorted.collect() })
    }
}

/// A fallible sort. The standard library's cannot return an error, and panics on an order that is
/// not total.
fn merge_sort<T>(mut items: Vec<(Value, T)>) -> Result<Vec<(Value, T)>> {
    if items.len() < 2 {
        return Ok(items);
    }
    let mut merged = Vec::with_capacity(items.len());
    let mut right = merge_sort(items.split_off(items.len() / 2))?.into_iter().peekable();
    for left in merge_sort(items)? {
        while right.peek().map_or(Ok(false), |next| next.0.is_less(&left.0))? {
            merged.extend(right.next());
        }
        merged.push(left);
    }
    merged.extend(right);
    Ok(merged)
}

fn first_difference(own: &List, other: &List) -> Result<Option<(Value, Value)>> {
    for (own, other) in own.iter().zip(other.iter()) {
        if !own.is_same_or_equal(&other)? {
            return Ok(Some((own, other)));
        }
    }
    Ok(None)
}

fn same_members(own: &List, other: &List) -> Result<bool> {
    Ok(own.len() == other.len() && nested(|| first_difference(own, other))?.is_none())
}

/// Order matters only if both maps are ordered.
fn same_entries(own: &Dict, other: &Dict) -> Result<bool> {
    if own.len() != other.len() {
        return Ok(false);
    }
    for ((key, value), (key_beside, _)) in own.iter().zip(other.iter()) {
        let is_in_place = !(own.is_ordered && other.is_ordered) || key.equals(&key_beside)?;
        if !is_in_place || !other.get(&key)?.map_or(Ok(false), |it| value.is_same_or_equal(&it))? {
            return Ok(false);
        }
    }
    Ok(true)
}
