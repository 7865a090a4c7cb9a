//! The filters that choose at random. With a seed they choose what Python would.

use brine_jinja::text::hex;
use brine_jinja::{Argument, Arguments, Caller, Error, Result, Table, Value, fail, spend};
use rand_mt::Mt;

use super::digests::{bytes_of, digest};

pub(super) const FILTERS: Table = &[
    ("random", |arguments| {
        let (mut random, all) = (Random::system(&arguments.caller())?, arguments.one()?);
        let item = match all.length()? {
            0 => None,
            length => match all.item(&random.index(length)?.into())? {
                None => fail!("`random` needs a list or text, and is given {}", all.kind()),
                item => item,
            },
        };
        Ok(item.unwrap_or_else(|| Value::Undefined("a random item of an empty sequence".into())))
    }),
    ("random_sample", sample),
    ("random_shuffle", shuffle),
    ("random_str", |arguments| {
        let (mut random, [size]) =
            (Random::system(&arguments.caller())?, arguments.bind(["size"])?);
        random
            .text(&[UPPERCASE, LOWERCASE, DIGITS, "+/"].concat(), size.integer_or(32)?)
            .map(Value::from)
    }),
    ("random_hash", hash),
    ("rand_str", hash),
    ("gen_mac", |arguments| {
        let mut random = Random::system(&arguments.caller())?;
        let prefix = arguments.bind(["prefix"])?[0].or("AC:DE:48").text()?;
        let [.., a, b, c] = random.word()?.to_be_bytes();
        Ok(format!("{prefix}:{a:02X}:{b:02X}:{c:02X}").into())
    }),
];

pub(in crate::template) const LOWERCASE: &str = "abcdefghijklmnopqrstuvwxyz";
pub(in crate::template) const UPPERCASE: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZ";
pub(in crate::template) const DIGITS: &str = "0123456789";

const PLACEHOLDER_WORDS: &str = "lorem ipsum dolor sit amet consectetur adipiscing elit sed do \
    eiusmod tempor incididunt ut labore et dolore magna aliqua enim ad minim veniam quis nostrud";

pub(in crate::template) enum Random {
    /// The kernel's generator, since trees make passwords with it.
    System,
    Seeded(Box<Mt>),
}

impl Random {
    pub(in crate::template) fn system(caller: &Caller) -> Result<Self> {
        if caller.must_be_repeatable() {
            fail!("a random value needs a seed here, so that every master gets the same one");
        }
        Ok(Self::System)
    }

    /// Python's `random.Random(seed)`, for a whole number or a text.
    pub(in crate::template) fn seeded(seed: &Value) -> Result<Self> {
        let number = match (seed.as_i64(), seed.as_str()) {
            (Some(number), _) => number.unsigned_abs().to_be_bytes().to_vec(),
            (_, Some(text)) => [text.as_bytes(), &digest("sha512", text.as_bytes())?].concat(),
            _ => {
                return Err(seed.mismatch("a seed must be text or a whole number of up to 64 bits"));
            }
        };
        let word = |bytes: &[u8]| bytes.iter().fold(0, |word, byte| word << 8 | u32::from(*byte));
        let mut key = Vec::from_iter(number.rchunks(4).map(word));
        key.truncate(1 + key.iter().rposition(|word| *word != 0).unwrap_or(0));
        spend(4096).map(|()| Self::Seeded(Mt::new_with_key(key).into()))
    }

    fn word(&mut self) -> Result<u32> {
        spend(256)?;
        match self {
            Self::System => getrandom::u32().map_err(|why| Error::new(why.to_string())),
            Self::Seeded(generator) => Ok(generator.next_u32()),
        }
    }

    /// A number from `first` to `last`. It draws bits until they are in the range, as Python does.
    pub(in crate::template) fn between(&mut self, first: i64, last: i64) -> Result<i64> {
        let count = last.checked_sub(first).and_then(|it| u64::try_from(it).ok());
        let Some(count) = count.map(|it| it + 1) else { fail!("the range is empty, or too large") };
        let bits = u64::BITS - count.leading_zeros();
        loop {
            let low = u64::from(self.word()?);
            let drawn = match bits {
                ..=32 => low >> (32 - bits),
                _ => u64::from(self.word()?) >> (64 - bits) << 32 | low,
            };
            if drawn < count {
                return Ok(first + drawn as i64);
            }
        }
    }

    fn index(&mut self, length: usize) -> Result<usize> {
        self.between(0, length as i64 - 1).map(|index| index as usize)
    }

    pub(in crate::template) fn text(&mut self, alphabet: &str, length: i64) -> Result<String> {
        let chars = Vec::from_iter(alphabet.chars());
        (0..length).map(|_| Ok(chars[self.index(chars.len())?])).collect()
    }

    /// Python has two methods, which draw differently, and picks the one that needs less memory.
    fn sample(&mut self, mut pool: Vec<Value>, size: usize) -> Result<Vec<Value>> {
        let table = if size > 5 { 4_usize.pow((3 * size - 1).ilog(4) + 1) } else { 0 };
        if pool.len() <= 21 + table {
            return (0..size)
                .map(|_| self.index(pool.len()).map(|at| pool.swap_remove(at)))
                .collect();
        }
        let mut chosen = indexmap::IndexSet::new();
        while chosen.len() < size {
            chosen.insert(self.index(pool.len())?);
        }
        Ok(chosen.into_iter().map(|at| pool[at].clone()).collect())
    }
}

pub(in crate::template) fn sample(arguments: Arguments) -> Result {
    let (caller, [all, size, seed]) =
        (arguments.caller(), arguments.bind(["value", "size", "seed"])?);
    draw(&caller, all.value()?.members()?, size.integer()?, &seed)
}

pub(in crate::template) fn shuffle(arguments: Arguments) -> Result {
    let (caller, [all, seed]) = (arguments.caller(), arguments.bind(["value", "seed"])?);
    let pool = all.value()?.members()?;
    let size = pool.len() as i64;
    draw(&caller, pool, size, &seed)
}

fn draw(caller: &Caller, pool: Vec<Value>, size: i64, seed: &Argument) -> Result {
    let Some(size) = usize::try_from(size).ok().filter(|size| *size <= pool.len()) else {
        fail!("`size` must be from 0 to the number of members");
    };
    let mut random = match seed.or(()) {
        Value::None => Random::system(caller)?,
        seed => Random::seeded(&hex(&digest("sha512", &bytes_of(&seed)?)?).into())?,
    };
    random.sample(pool, size).map(Value::list)
}

/// The hash of a random number up to `size`.
fn hash(arguments: Arguments) -> Result {
    let mut random = Random::system(&arguments.caller())?;
    let [size, algorithm] = arguments.bind(["size", "hash_type"])?;
    let number = random.between(0, size.integer_or(9_999_999_999)?)?;
    let algorithm = if algorithm.flag(false)? { algorithm.text()? } else { "md5" };
    Ok(hex(&digest(algorithm, number.to_string().as_bytes())?).into())
}

/// `lipsum`: paragraphs of placeholder text.
pub(super) fn placeholder_text(arguments: Arguments) -> Result {
    let mut random = Random::system(&arguments.caller())?;
    let [count, html, least, most] = arguments.bind(["n", "html", "min", "max"])?;
    let (words, mut paragraphs) = (Vec::from_iter(PLACEHOLDER_WORDS.split(' ')), Vec::new());
    for _ in 0..count.integer_or(5)? {
        let length =
            random.between(least.integer_or(20)?, most.integer_or(100)?.saturating_sub(1))?;
        let chosen = (0..length).map(|_| Ok(words[random.index(words.len())?]));
        let mut text = chosen.collect::<Result<Vec<_>>>()?.join(" ") + ".";
        text[..1].make_ascii_uppercase();
        paragraphs.push(text);
    }
    Ok(match html.flag(true)? {
        true => Value::Markup(
            Vec::from_iter(paragraphs.iter().map(|it| format!("<p>{it}</p>"))).join("\n").into(),
        ),
        false => paragraphs.join("\n\n").into(),
    })
}
