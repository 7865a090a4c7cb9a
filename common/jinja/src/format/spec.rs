//! Formats one string or number according to a format spec.

use num_bigint::BigInt;
use num_traits::{Signed, ToPrimitive};

use crate::{Result, fail, spend, text};

/// The maximum number of digits after the decimal point.
const MAX_PRECISION: usize = 2000;

#[derive(Default)]
pub(super) struct Spec {
    pub(super) fill: Option<char>,
    /// `<`, `>`, `^`, or `=` for padding after the sign.
    pub(super) align: Option<char>,
    /// `+`, `-` or a space.
    pub(super) sign: Option<char>,
    pub(super) drops_sign_of_zero: bool,
    pub(super) is_alternate: bool,
    pub(super) width: usize,
    pub(super) grouping: Option<char>,
    pub(super) precision: Option<usize>,
    pub(super) kind: Option<char>,
}

impl Spec {
    pub(super) fn text(&self, text: &str) -> Result<String> {
        let kept = self.precision.and_then(|count| text.char_indices().nth(count));
        self.pad("", &text[..kept.map_or(text.len(), |(end, _)| end)], '<')
    }

    /// Formats an integer. The precision is the minimum number of digits.
    pub(super) fn integer(&self, number: &BigInt) -> Result<String> {
        let (radix, prefix) = match self.kind {
            Some('b') => (2, "0b"),
            Some('o') => (8, "0o"),
            Some('x') => (16, "0x"),
            Some('X') => (16, "0X"),
            Some('c') => match number.to_u32().and_then(char::from_u32) {
                Some(c) => return self.pad("", &c.to_string(), '>'),
                None => fail!("this number is not the code of a character"),
            },
            _ => (10, ""),
        };
        let digits = self.cased(number.magnitude().to_str_radix(radix));
        let zeros = self.precision.unwrap_or(0).saturating_sub(digits.len());
        spend(zeros)?;
        let head =
            [self.sign_of(number.is_negative()), if self.is_alternate { prefix } else { "" }];
        self.number(
            &head.concat(),
            &("0".repeat(zeros) + &digits),
            "",
            if radix == 10 { 3 } else { 4 },
        )
    }

    pub(super) fn float(&self, number: f64) -> Result<String> {
        if self.precision > Some(MAX_PRECISION) {
            fail!("a precision is above the limit of {MAX_PRECISION}");
        }
        let is_percent = self.kind == Some('%');
        let size = if is_percent { number.abs() * 100.0 } else { number.abs() };
        let digits = if size.is_finite() { self.float_digits(size) } else { text::float(size) };
        let is_zero = size.is_finite()
            && !digits.split('e').next().unwrap_or("").contains(|c| matches!(c, '1'..='9'));
        let is_negative =
            number.is_sign_negative() && !number.is_nan() && !(is_zero && self.drops_sign_of_zero);
        let digits = self.cased(digits) + if is_percent { "%" } else { "" };
        let (whole, tail) = digits.split_at(digits.bytes().take_while(u8::is_ascii_digit).count());
        self.number(self.sign_of(is_negative), whole, tail, 3)
    }

    fn float_digits(&self, size: f64) -> String {
        let precision = self.precision.unwrap_or(6);
        let scientific = |digits: usize| text::with_signed_exponent(&format!("{size:.digits$e}"));
        let digits = match self.kind {
            Some('f' | 'F' | '%') => format!("{size:.precision$}"),
            Some('e' | 'E') => scientific(precision),
            None if self.precision.is_none() => text::float(size),
            _ => {
                let significant = precision.max(1);
                let rounded = scientific(significant - 1);
                let power: i64 =
                    rounded.split('e').nth(1).and_then(|it| it.parse().ok()).unwrap_or(0);
                // Without a presentation type, fixed notation needs room for one digit after the
                // point.
                let is_fixed =
                    (-4..significant as i64 - i64::from(self.kind.is_none())).contains(&power);
                let decimals = (significant as i64 - 1 - power).max(0) as usize;
                let digits = if is_fixed { format!("{size:.decimals$}") } else { rounded };
                let digits =
                    if self.is_alternate { digits } else { without_trailing_zeros(&digits) };
                if self.kind.is_none() && !digits.contains(['.', 'e']) {
                    digits + ".0"
                } else {
                    digits
                }
            }
        };
        match digits.split_at(digits.find('e').unwrap_or(digits.len())) {
            (whole, exponent) if self.is_alternate && !whole.contains('.') => {
                format!("{whole}.{exponent}")
            }
            _ => digits,
        }
    }

    fn cased(&self, digits: String) -> String {
        if self.kind.is_some_and(char::is_uppercase) { digits.to_uppercase() } else { digits }
    }

    fn sign_of(&self, is_negative: bool) -> &'static str {
        match self.sign {
            _ if is_negative => "-",
            Some('+') => "+",
            Some(' ') => " ",
            _ => "",
        }
    }

    /// Groups the digits of the integer part, including any zero padding.
    fn number(&self, head: &str, whole: &str, tail: &str, group: usize) -> Result<String> {
        let Some(separator) = self.grouping.filter(|_| !whole.is_empty()) else {
            return self.pad(head, &[whole, tail].concat(), '>');
        };
        spend(self.width)?;
        let pads_with_zeros = self.fill == Some('0') && self.align == Some('=');
        let min_width =
            if pads_with_zeros { self.width.saturating_sub(head.len() + tail.len()) } else { 0 };
        let mut reversed = String::new();
        for (count, digit) in whole.chars().rev().chain(std::iter::repeat('0')).enumerate() {
            if count >= whole.len() && reversed.len() >= min_width {
                break;
            }
            reversed.extend(
                (count > 0 && count % group == 0).then_some(separator).into_iter().chain([digit]),
            );
        }
        self.pad(head, &String::from_iter(reversed.chars().rev().chain(tail.chars())), '>')
    }

    fn pad(&self, head: &str, body: &str, default_align: char) -> Result<String> {
        let count = self.width.saturating_sub(head.len() + body.chars().count());
        spend(count.saturating_add(body.len()))?;
        let fill = |count| String::from(self.fill.unwrap_or(' ')).repeat(count);
        Ok(match self.align.unwrap_or(default_align) {
            '<' => [head, body, &fill(count)].concat(),
            '^' => [&fill(count / 2), head, body, &fill(count - count / 2)].concat(),
            '=' => [head, &fill(count), body].concat(),
            _ => [&fill(count), head, body].concat(),
        })
    }
}

fn without_trailing_zeros(number: &str) -> String {
    let (digits, exponent) = number.split_at(number.find('e').unwrap_or(number.len()));
    let short = if digits.contains('.') {
        digits.trim_end_matches('0').trim_end_matches('.')
    } else {
        digits
    };
    [short, exponent].concat()
}
