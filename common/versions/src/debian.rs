//! Compares Debian versions, `[epoch:]upstream[-revision]`.

use std::cmp::Ordering;

pub fn compare(one: &str, other: &str) -> Ordering {
    let pairs = parts(one).into_iter().zip(parts(other));
    pairs.fold(Ordering::Equal, |order, (one, other)| order.then_with(|| compare_part(one, other)))
}

fn parts(version: &str) -> [&[u8]; 3] {
    let (epoch, rest) = version.split_once(':').unwrap_or(("", version));
    let (upstream, revision) = rest.rsplit_once('-').unwrap_or((rest, ""));
    [epoch, upstream, revision].map(str::as_bytes)
}

/// Compares one part, which alternates between text and numbers.
fn compare_part(mut one: &[u8], mut other: &[u8]) -> Ordering {
    while !one.is_empty() || !other.is_empty() {
        let order = text(&mut one).cmp(&text(&mut other));
        let order = order.then(number(&mut one).cmp(&number(&mut other)));
        if order.is_ne() {
            return order;
        }
    }
    Ordering::Equal
}

/// Consumes the leading text and returns its sort key. The order is `~`, the end of the text,
/// letters, then everything else.
fn text(rest: &mut &[u8]) -> Vec<i32> {
    let weight = |&byte: &u8| match byte {
        b'~' => -1,
        _ if byte.is_ascii_alphabetic() => i32::from(byte),
        _ => i32::from(byte) + 256,
    };
    take(rest, |byte| !byte.is_ascii_digit()).iter().map(weight).chain([0]).collect()
}

/// Consumes the leading number, of any length, and returns its sort key.
fn number<'a>(rest: &mut &'a [u8]) -> (usize, &'a [u8]) {
    take(rest, |&byte| byte == b'0');
    let digits = take(rest, u8::is_ascii_digit);
    (digits.len(), digits)
}

fn take<'a>(rest: &mut &'a [u8], belongs: fn(&u8) -> bool) -> &'a [u8] {
    let taken;
    (taken, *rest) = rest.split_at(rest.iter().take_while(|byte| belongs(byte)).count());
    taken
}
