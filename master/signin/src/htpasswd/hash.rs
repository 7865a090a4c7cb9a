//! The salted hashes that `htpasswd` writes: bcrypt, SHA-crypt and Apache's MD5. Its unsalted SHA-1,
//! its DES, which reads 8 characters, and plain text are not among them.

use md5::{Digest as _, Md5};
use sha_crypt::{Params, sha256_crypt, sha512_crypt};

use crate::digest::digest;

/// The order in which each scheme encodes the bytes of its hash.
const MD5_ORDER: &[u8] = &[0, 6, 12, 1, 7, 13, 2, 8, 14, 3, 9, 15, 4, 10, 5, 11];
const SHA256_ORDER: &[u8] = &[
    0, 10, 20, 21, 1, 11, 12, 22, 2, 3, 13, 23, 24, 4, 14, 15, 25, 5, 6, 16, 26, 27, 7, 17, 18, 28,
    8, 9, 19, 29, 31, 30,
];
const SHA512_ORDER: &[u8] = &[
    0, 21, 42, 22, 43, 1, 44, 2, 23, 3, 24, 45, 25, 46, 4, 47, 5, 26, 6, 27, 48, 28, 49, 7, 50, 8,
    29, 9, 30, 51, 31, 52, 10, 53, 11, 32, 12, 33, 54, 34, 55, 13, 56, 14, 35, 15, 36, 57, 37, 58,
    16, 59, 17, 38, 18, 39, 60, 40, 61, 19, 62, 20, 41, 63,
];

pub(super) struct Hash {
    pub(super) text: String,
    scheme: Scheme,
}

enum Scheme {
    Bcrypt,
    Md5,
    Sha256(Params),
    Sha512(Params),
}

impl Hash {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let params = |rounds: &str| Params::new(rounds.strip_prefix("rounds=")?.parse().ok()?).ok();
        let scheme = match Vec::from_iter(text.split('$'))[..] {
            ["", "2a" | "2b" | "2y", _, _] => {
                text.parse::<bcrypt::HashParts>().ok().map(|_| Scheme::Bcrypt)?
            }
            ["", "apr1", _, sum] if sum.len() == 22 => Scheme::Md5,
            ["", "5", _, sum] if sum.len() == 43 => Scheme::Sha256(Params::default()),
            ["", "6", _, sum] if sum.len() == 86 => Scheme::Sha512(Params::default()),
            ["", "5", rounds, _, sum] if sum.len() == 43 => Scheme::Sha256(params(rounds)?),
            ["", "6", rounds, _, sum] if sum.len() == 86 => Scheme::Sha512(params(rounds)?),
            _ => return None,
        };
        Some(Self { text: text.into(), scheme })
    }

    pub(super) fn matches(&self, password: &str) -> bool {
        let mut fields = self.text.rsplit('$');
        let (sum, salt) = (fields.next().unwrap_or_default(), fields.next().unwrap_or_default());
        let (password, salt) = (password.as_bytes(), salt.as_bytes());
        let computed = match self.scheme {
            Scheme::Bcrypt => return bcrypt::verify(password, &self.text).unwrap_or(false),
            Scheme::Md5 => encode(&apache_md5(password, salt), MD5_ORDER),
            Scheme::Sha256(params) => encode(&sha256_crypt(password, salt, params), SHA256_ORDER),
            Scheme::Sha512(params) => encode(&sha512_crypt(password, salt, params), SHA512_ORDER),
        };
        digest(&[&computed]) == digest(&[sum])
    }
}

/// The Base64 of crypt(3).
fn encode(hash: &[u8], order: &[u8]) -> String {
    const DIGITS: &[u8] = b"./0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let mut text = String::new();
    for group in order.chunks(3) {
        let mut bits = group.iter().fold(0, |bits, &at| bits << 8 | usize::from(hash[at as usize]));
        for _ in 0..=group.len() {
            text.push(DIGITS[bits % 64].into());
            bits /= 64;
        }
    }
    text
}

/// MD5-crypt with the prefix `$apr1$`, which `htpasswd` writes when given no option.
fn apache_md5(password: &[u8], salt: &[u8]) -> [u8; 16] {
    let md5 = |parts: &[&[u8]]| -> [u8; 16] { Md5::digest(parts.concat()).into() };
    let alternate = md5(&[password, salt, password]);
    let mut tail = Vec::from_iter(alternate.into_iter().cycle().take(password.len()));
    let mut length = password.len();
    while length > 0 {
        tail.push(if length % 2 == 1 { 0 } else { password[0] });
        length /= 2;
    }
    (0..1000).fold(md5(&[password, b"$apr1$", salt, &tail]), |sum, round| {
        let (first, last) =
            if round % 2 == 1 { (password, &sum[..]) } else { (&sum[..], password) };
        let salt = if round % 3 == 0 { &[][..] } else { salt };
        md5(&[first, salt, if round % 7 == 0 { &[][..] } else { password }, last])
    })
}
