//! The arithmetic operators: `+ - * / // % **`.

use std::cmp::Ordering;

use num_bigint::BigInt;
use num_integer::Integer;
use num_traits::{FromPrimitive, Signed, ToPrimitive, Zero};

use super::{List, Value};
use crate::syntax::tree::Operator;
use crate::{Error, Result, fail, limits, spend};

#[derive(Clone, Copy)]
pub(crate) enum Number<'a> {
    Int(i64),
    Big(&'a BigInt),
    Float(f64),
}

impl<'a> Number<'a> {
    /// A boolean is 0 or 1.
    pub(crate) fn of(value: &'a Value) -> Option<Self> {
        match value {
            Value::Big(number) => Some(Self::Big(number)),
            Value::Float(number) => Some(Self::Float(*number)),
            _ => value.as_i64().map(Self::Int),
        }
    }

    pub(crate) fn to_f64(self) -> Result<f64> {
        match self {
            Self::Int(number) => Ok(number as f64),
            Self::Big(number) => number.to_f64().filter(|it| it.is_finite()).ok_or_else(too_large),
            Self::Float(number) => Ok(number),
        }
    }

    /// `None` for a float.
    pub(crate) fn whole(self) -> Option<BigInt> {
        match self {
            Self::Int(number) => Some(number.into()),
            Self::Big(number) => Some(number.clone()),
            Self::Float(_) => None,
        }
    }

    /// `int(number)`
    pub(crate) fn truncated(self) -> Result<BigInt> {
        let whole =
            if let Self::Float(number) = self { BigInt::from_f64(number) } else { self.whole() };
        whole.ok_or_else(|| Error::new("infinity and NaN have no whole part"))
    }

    /// Compares exactly, without rounding an integer to a float.
    pub(crate) fn compare(&self, other: &Self) -> Option<Ordering> {
        match (*self, *other) {
            (Self::Int(a), Self::Int(b)) => Some(a.cmp(&b)),
            (Self::Float(a), Self::Float(b)) => a.partial_cmp(&b),
            (Self::Float(float), whole) => match BigInt::from_f64(float) {
                Some(part) => {
                    Some(part.cmp(&whole.whole()?).then(float.fract().partial_cmp(&0.0)?))
                }
                None => float.partial_cmp(&0.0),
            },
            (_, Self::Float(_)) => other.compare(self).map(Ordering::reverse),
            (a, b) => Some(a.whole().cmp(&b.whole())),
        }
    }
}

fn too_large() -> Error {
    Error::new("a number is too large for a float")
}

impl Value {
    pub fn plus(&self, other: &Self) -> Result {
        self.apply(Operator::Add, other)
    }

    pub(crate) fn signed(&self, is_minus: bool) -> Result {
        match Number::of(self) {
            Some(Number::Float(number)) => Ok(if is_minus { -number } else { number }.into()),
            Some(_) => {
                Self::Int(0).apply(if is_minus { Operator::Subtract } else { Operator::Add }, self)
            }
            None => Err(self.mismatch(format_args!("{} has no sign", self.kind()))),
        }
    }

    pub(crate) fn apply(&self, operator: Operator, other: &Self) -> Result {
        let result = match (Number::of(self), Number::of(other)) {
            (Some(own), Some(other)) => numbers(operator, own, other),
            _ => self.containers(operator, other),
        };
        result?.charged()
    }

    fn containers(&self, operator: Operator, other: &Self) -> Result {
        let joined = || {
            Vec::from_iter(
                [self, other].into_iter().filter_map(Self::as_sequence).flat_map(List::iter),
            )
        };
        match (operator, self, other) {
            (Operator::Add, Self::Str(a), Self::Str(b)) => Ok([&**a, b].concat().into()),
            (Operator::Add, Self::Str(_) | Self::Markup(_), Self::Str(_) | Self::Markup(_)) => {
                Ok(Self::Markup([self.escaped()?, other.escaped()?].concat().into()))
            }
            (Operator::Add, Self::List(_), Self::List(_)) => Ok(Self::list(joined())),
            (Operator::Add, ..) if self.as_tuple().and(other.as_tuple()).is_some() => {
                Ok(Self::tuple(joined()))
            }
            (Operator::Multiply, ..)
                if let Some(times) = other.as_i64()
                    && let Some(all) = self.repeated(times) =>
            {
                all
            }
            (Operator::Multiply, ..)
                if let Some(times) = self.as_i64()
                    && let Some(all) = other.repeated(times) =>
            {
                all
            }
            (Operator::Subtract, ..)
                if [self, other].iter().any(|it| it.is_set_like() && !it.is_set())
                    || self.is_set() && other.is_set() =>
            {
                self.difference(other)
            }
            _ => {
                let symbol = ["+", "-", "*", "/", "//", "%", "**"][operator as usize];
                let (own, kind) = (self.defined()?.kind(), other.kind());
                Err(other.mismatch(format_args!("`{symbol}` cannot take {own} and {kind}")))
            }
        }
    }

    /// The set of this value's members that are not in `other`.
    pub(crate) fn difference(&self, other: &Self) -> Result {
        let (own, other) = (Self::set(self.members()?)?, Self::set(other.members()?)?);
        let kept = own
            .items()?
            .filter(|member| !member.as_ref().is_ok_and(|it| other.contains(it).unwrap_or(false)));
        Self::set(kept.collect::<Result<_>>()?)
    }

    /// `None` if it cannot be repeated.
    fn repeated(&self, times: i64) -> Option<Result> {
        let times = times.max(0) as usize;
        if let Some(text) = self.as_str() {
            return Some(
                spend(text.len().saturating_mul(times))
                    .map(|()| self.same_kind(text.repeat(times))),
            );
        }
        let members = Vec::from_iter(self.as_sequence()?.iter());
        let count = members.len().saturating_mul(times);
        Some(spend(count.saturating_mul(size_of::<Self>())).map(|()| {
            let all = Vec::from_iter(members.iter().cycle().take(count).cloned());
            if matches!(self, Self::List(_)) { Self::list(all) } else { Self::tuple(all) }
        }))
    }
}

fn numbers(operator: Operator, a: Number<'_>, b: Number<'_>) -> Result {
    use Operator::{Add, Divide, FloorDivide, Modulo, Multiply, Power, Subtract};
    if matches!(operator, Divide | FloorDivide | Modulo) && b.to_f64().is_ok_and(|b| b == 0.0) {
        fail!("division by zero");
    }
    if let (Number::Int(a), Number::Int(b)) = (a, b) {
        let narrow = match operator {
            Add => a.checked_add(b),
            Subtract => a.checked_sub(b),
            Multiply => a.checked_mul(b),
            FloorDivide if b > 0 => Some(a.div_euclid(b)),
            Modulo if b > 0 => Some(a.rem_euclid(b)),
            _ => None,
        };
        if let Some(number) = narrow {
            return Ok(number.into());
        }
    }
    let Some((x, y)) =
        a.whole().zip(b.whole()).filter(|(_, y)| operator != Power || !y.is_negative())
    else {
        return floats(operator, a.to_f64()?, b.to_f64()?).map(Value::Float);
    };
    Value::big(match operator {
        Add => x + y,
        Subtract => x - y,
        Multiply => x * y,
        Divide => return quotient(&x, &y).map(Value::Float),
        FloorDivide => x.div_floor(&y),
        Modulo => x.mod_floor(&y),
        Power if x.bits() <= 1 => x.pow(if y.is_zero() { 0 } else { 2 - u32::from(y.is_odd()) }),
        // Cap the exponent: the capped result already exceeds the digit limit, so it fails the same
        // way.
        Power => x.pow(
            y.to_u32().unwrap_or(u32::MAX).min((limits::INTEGER_BITS / (x.bits() - 1)) as u32 + 1),
        ),
    })
}

/// The float nearest to `x / y`.
fn quotient(x: &BigInt, y: &BigInt) -> Result<f64> {
    let shift = 66 + y.bits() as i32 - x.bits() as i32;
    let (whole, rest) =
        (x.magnitude() << shift.max(0)).div_rem(&(y.magnitude() << (-shift).max(0)));
    // The lowest bit records a remainder, so that what looks like a tie is not rounded as one.
    let digits = (whole.to_u128().unwrap_or(0) | u128::from(!rest.is_zero())) as f64;
    let size = digits * 2f64.powi(-shift / 2) * 2f64.powi(-shift - -shift / 2);
    let signed = if x.is_negative() == y.is_negative() { size } else { -size };
    if size.is_finite() { Ok(signed) } else { Err(too_large()) }
}

fn floats(operator: Operator, a: f64, b: f64) -> Result<f64> {
    let remainder = a % b;
    let is_wrapped = remainder != 0.0 && (b < 0.0) != (remainder < 0.0);
    Ok(match operator {
        Operator::Add => a + b,
        Operator::Subtract => a - b,
        Operator::Multiply => a * b,
        Operator::Divide => a / b,
        Operator::Modulo if is_wrapped => remainder + b,
        Operator::Modulo if remainder == 0.0 => 0f64.copysign(b),
        Operator::Modulo => remainder,
        Operator::FloorDivide => match (a - remainder) / b - f64::from(u8::from(is_wrapped)) {
            0.0 => 0f64.copysign(a / b),
            whole => whole.floor() + f64::from(u8::from(whole - whole.floor() > 0.5)),
        },
        Operator::Power => match a.powf(b) {
            power if power.is_finite() || !a.is_finite() || !b.is_finite() => power,
            _ => fail!("this power is too large, or is no real number"),
        },
    })
}
