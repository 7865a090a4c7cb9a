//! `value[key]` and `value[start:stop:step]`.

use super::{List, Object, Range, Value};
use crate::{Result, fail};

impl Value {
    /// `None` if there is no such item, or the key is of the wrong type.
    pub fn item(&self, key: &Self) -> Result<Option<Self>> {
        if let Self::Dict(dict) = self.defined()? {
            return dict.get(key.usable()?).or(Ok(None));
        }
        let Some(index) = key.as_i64() else { return Ok(None) };
        self.charge_scan()?;
        let index = if index < 0 { index + self.size().unwrap_or(0) as i64 } else { index };
        let Ok(index) = usize::try_from(index) else { return Ok(None) };
        Ok(match (self.as_str(), self.as_object()) {
            (Some(text), _) => text.chars().nth(index).map(|c| self.same_kind(c.to_string())),
            (_, Some(Object::Range(range))) => range.get(index).map(Self::Int),
            _ => self.as_sequence().and_then(|members| members.get(index)),
        })
    }

    pub(crate) fn is_indexed(&self) -> bool {
        self.as_str().is_some()
            || self.as_sequence().is_some()
            || matches!(self.as_object(), Some(Object::Range(_)))
    }

    pub fn slice(&self, bounds: [Self; 3]) -> Result {
        let Some(length) = self.size().filter(|_| self.is_indexed()) else {
            return Err(self.mismatch(format_args!("{} cannot be sliced", self.kind())));
        };
        self.charge_scan()?;
        let range = slice_range(length, bounds)?;
        let places = (0..).map_while(|index| range.get(index).map(|place| place as usize));
        if let Some(text) = self.as_str() {
            return Ok(if text.len() == length {
                self.same_kind(String::from_iter(places.map(|at| char::from(text.as_bytes()[at]))))
            } else {
                crate::spend(length / 8)?;
                let chars = Vec::from_iter(text.chars());
                self.same_kind(String::from_iter(places.map(|at| chars[at])))
            });
        }
        let members = |all: &List| Vec::from_iter(places.filter_map(|at| all.get(at)));
        Ok(match (self, self.as_tuple(), self.as_object()) {
            (Self::List(all), ..) => Self::list(members(all)),
            (_, Some(all), _) => Self::tuple(members(all)),
            (.., Some(&Object::Range(Range { start, step, .. }))) => {
                let at = |place: i64| start.saturating_add(place.saturating_mul(step));
                let step = step.saturating_mul(range.step);
                Object::Range(Range { start: at(range.start), stop: at(range.stop), step }).into()
            }
            _ => Self::None,
        })
    }

    /// Converts a slice bound. One beyond 64 bits saturates.
    pub(crate) fn as_bound(&self) -> Result<Option<i64>> {
        match self {
            Self::None => Ok(None),
            Self::Big(number) => Ok(Some(if **number > 0.into() { i64::MAX } else { -i64::MAX })),
            _ => self.as_i64().map(Some).ok_or_else(|| {
                self.mismatch(format_args!(
                    "an index must be a whole number, and is {}",
                    self.kind()
                ))
            }),
        }
    }
}

/// The indexes that a slice selects from a sequence of this length.
fn slice_range(length: usize, [start, stop, step]: [Value; 3]) -> Result<Range> {
    let (length, step) = (length as i64, step.as_bound()?.unwrap_or(1));
    if step == 0 {
        fail!("the step of a slice cannot be 0");
    }
    let (low, high) = if step > 0 { (0, length) } else { (-1, length - 1) };
    let clamp = |bound: i64| if bound < 0 { bound + length } else { bound }.clamp(low, high);
    let (first, last) = if step > 0 { (low, high) } else { (high, low) };
    Ok(Range {
        start: start.as_bound()?.map_or(first, clamp),
        stop: stop.as_bound()?.map_or(last, clamp),
        step,
    })
}
