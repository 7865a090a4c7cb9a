//! `file.find`

use std::cmp::Ordering;
use std::fs::Metadata;
use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use brine_matchers::python_regex::Regex;
use brine_runtime::arguments::Rest;
use brine_runtime::function::{Function, Return};
use brine_sls::data;
use brine_sls::tree::Content;
use brine_system::filesystem::{
    Algorithm, ExpandedPath, Kind, Owner, PathAt, SymlinkMode, expand_glob,
};
use brine_wire::value::Value;
use serde::Deserialize;

use super::{metadata, open, text};
use crate::exec::{BlockingContext, CallContext, functions};

functions! {
    impl Find;
}

const TYPES: [(char, Kind); 7] = [
    ('b', Kind::BlockDevice),
    ('c', Kind::CharacterDevice),
    ('d', Kind::Directory),
    ('f', Kind::RegularFile),
    ('l', Kind::Symlink),
    ('p', Kind::Fifo),
    ('s', Kind::Socket),
];

#[derive(Deserialize)]
struct Find {
    path: ExpandedPath,
    /// The word `print` or `delete`, in place of the keyword.
    args: Rest,
    name: Option<String>,
    iname: Option<String>,
    regex: Option<String>,
    iregex: Option<String>,
    r#type: Option<String>,
    owner: Option<String>,
    group: Option<String>,
    size: Option<String>,
    mtime: Option<String>,
    grep: Option<String>,
    #[serde(default)]
    mindepth: usize,
    maxdepth: Option<usize>,
    print: Option<String>,
    /// The types to delete, or `a` for all.
    delete: Option<String>,
    /// Lists what `delete` would remove.
    #[serde(default)]
    test: bool,
}

type Parser<'a> = &'a dyn Fn(&str) -> Result<Criterion>;

enum Criterion {
    Name(Regex),
    Type(Vec<Kind>),
    User(Vec<u32>),
    Group(Vec<u32>),
    Size(RangeInclusive<u64>),
    Modified(RangeInclusive<i64>),
    Text(Regex),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Field {
    Path,
    Name,
    Size,
    Type,
    Mode,
    Mtime,
    User,
    Group,
    Md5,
}

impl Function<CallContext, Return> for Find {
    const NAME: &str = "file.find";
    const HELP: &str = "Lists or deletes the entries below the paths that a glob matches. Only \
        those that meet all the given criteria count.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        ctx.blocking(move |ctx| self.find(ctx).map(Return::ok)).await
    }
}

impl Find {
    fn find(mut self, ctx: &BlockingContext) -> Result<Vec<Value>> {
        for word in self.args.0.iter().map(data::text) {
            match &*word {
                "delete" => self.delete = Some("f".into()),
                "print" => self.print = Some("path".into()),
                _ => bail!("unknown argument {word:?}; give a criterion as NAME=VALUE"),
            }
        }
        let criteria = self.criteria()?;
        let print = self.print.as_deref().or(self.delete.is_none().then_some("path"));
        let fields =
            words(print.unwrap_or_default()).map(|it| brine_runtime::yaml::convert(&it.into()));
        let fields = fields.collect::<Result<Vec<Field>>>().context("argument `print`")?;

        let mut pending =
            Vec::from_iter(expand_glob(&self.path)?.into_iter().map(|path| (path, 0)));
        let mut results = Vec::new();
        while let Some((path, depth)) = pending.pop() {
            ctx.cancellation.check()?;
            // The criteria see a symlink's target, but only a starting point is entered.
            let Ok(found) = metadata(&path, None) else { continue };
            if depth >= self.mindepth && meets_all(&criteria, &path, &found)? {
                match &mut fields
                    .iter()
                    .map(|it| it.of(&path, &found))
                    .collect::<Result<Vec<_>>>()?[..]
                {
                    [] => {}
                    [only] => results.push(only.take()),
                    several => results.push(several.to_vec().into()),
                }
                if self.delete.is_some() {
                    if !self.test {
                        PathAt::resolve(&path, SymlinkMode::NoFollow)?.remove()?;
                    }
                    results.push(path.to_string_lossy().into());
                    continue;
                }
            }
            if found.is_dir()
                && self.maxdepth.is_none_or(|max| depth < max)
                && (depth == 0 || !path.is_symlink())
            {
                let entries = path.read_dir().into_iter().flatten().flatten();
                pending.extend(entries.map(|entry| (entry.path(), depth + 1)));
            }
        }
        results.sort_by(compare);
        Ok(results)
    }

    /// The cheapest come first.
    fn criteria(&self) -> Result<Vec<Criterion>> {
        let wildcards =
            |glob: &str| glob.replace('.', r"\.").replace('?', ".?").replace('*', ".*") + "$";
        let name =
            |flags: &str, regex: &str| Regex::new(&format!("{flags}{regex}")).map(Criterion::Name);
        let parsers: [(&str, &Option<String>, Parser<'_>); 11] = [
            ("name", &self.name, &|it| name("", &wildcards(it))),
            ("iname", &self.iname, &|it| name("(?i)", &wildcards(it))),
            ("regex", &self.regex, &|it| name("", it)),
            ("iregex", &self.iregex, &|it| name("(?i)", it)),
            ("type", &self.r#type, &types),
            ("delete", &self.delete, &|it| types(if it == "a" { "bcdflps" } else { it })),
            ("owner", &self.owner, &|it| ids(it, Owner::user).map(Criterion::User)),
            ("group", &self.group, &|it| ids(it, Owner::group).map(Criterion::Group)),
            ("size", &self.size, &|it| sizes(it).context("expected a size such as +10m")),
            ("mtime", &self.mtime, &|it| times(it).context("expected an age such as 1w2d")),
            ("grep", &self.grep, &|it| Regex::new(it).map(Criterion::Text)),
        ];
        let mut criteria = Vec::new();
        for (argument, text, parse) in parsers {
            if let Some(text) = text {
                ensure!(!text.trim().is_empty(), "`{argument}` is empty");
                criteria.push(parse(text).with_context(|| format!("argument `{argument}`"))?);
            }
        }
        Ok(criteria)
    }
}

fn meets_all(criteria: &[Criterion], path: &Path, found: &Metadata) -> Result<bool> {
    for criterion in criteria {
        let is_met = match criterion {
            Criterion::Name(regex) => regex.matches_at_start(&name_of(path))?,
            Criterion::Type(kinds) => kinds.contains(&Kind::from_raw_mode(found.mode())),
            Criterion::User(ids) => ids.contains(&found.uid()),
            Criterion::Group(ids) => ids.contains(&found.gid()),
            Criterion::Size(range) => range.contains(&found.size()),
            Criterion::Modified(range) => range.contains(&found.mtime()),
            Criterion::Text(regex) => found.is_file() && regex.is_match(&text(path)?)?,
        };
        if !is_met {
            return Ok(false);
        }
    }
    Ok(true)
}

impl Field {
    fn of(&self, path: &Path, found: &Metadata) -> Result<Value> {
        let name_or_id = |owner: Owner, id: u32| match owner.name == id.to_string() {
            true => Value::from(id),
            false => owner.name.into(),
        };
        Ok(match self {
            Self::Path => path.to_string_lossy().into(),
            Self::Name => name_of(path).into(),
            Self::Size => found.size().into(),
            Self::Type => {
                let known = TYPES.iter().find(|it| it.1 == Kind::from_raw_mode(found.mode()));
                known.map_or('?', |it| it.0).to_string().into()
            }
            Self::Mode => (found.mode() & 0o777).into(),
            Self::Mtime => found.mtime().into(),
            Self::User => name_or_id(Owner::from_uid(found.uid()), found.uid()),
            Self::Group => name_or_id(Owner::from_gid(found.gid()), found.gid()),
            Self::Md5 if found.is_file() => {
                Algorithm::Md5.digest(&Content::File(open(path)?))?.into()
            }
            Self::Md5 => "".into(),
        })
    }
}

/// The text after the last slash, which is empty for a starting point that ends with one.
fn name_of(path: &Path) -> String {
    path.to_string_lossy().rsplit('/').next().unwrap_or_default().to_owned()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', ' ']).filter(|word| !word.is_empty())
}

fn types(letters: &str) -> Result<Criterion> {
    let kind = |letter: char| {
        let known = TYPES.iter().find(|it| it.0 == letter);
        Ok(known.with_context(|| format!("{letter:?} is not a type of file"))?.1)
    };
    words(letters).flat_map(str::chars).map(kind).collect::<Result<_>>().map(Criterion::Type)
}

fn ids(names: &str, look_up: fn(&str) -> Result<Owner>) -> Result<Vec<u32>> {
    words(names).map(|it| look_up(it)?.id().with_context(|| format!("there is no {it}"))).collect()
}

/// Splits off a leading `+` or `-`.
fn signed(text: &str) -> (&str, &str) {
    let text = text.trim();
    text.split_at(text.starts_with(['+', '-']).into())
}

/// `+N` is at least, `-N` at most, and `N` exactly that many whole units.
fn sizes(text: &str) -> Option<Criterion> {
    let (sign, size) = signed(text);
    let power = "bkmgt".find(size.chars().last()?.to_ascii_lowercase());
    let number = &size[..size.len() - usize::from(power.is_some())];
    let unit = 1_u64 << (10 * power.unwrap_or(0));
    let bytes = (number.trim().parse::<f64>().ok().filter(|it| *it >= 0.0)? * unit as f64) as u64;
    Some(Criterion::Size(match sign {
        "+" => bytes..=u64::MAX,
        "-" => 0..=bytes,
        _ => bytes..=bytes.saturating_add(unit - 1),
    }))
}

/// `-AGE` is at most that old, and any other at least.
fn times(text: &str) -> Option<Criterion> {
    let (sign, age) = signed(text);
    let mut seconds = None;
    for part in age.split_inclusive(char::is_alphabetic) {
        let units = [('w', 604_800.0), ('d', 86_400.0), ('h', 3600.0), ('m', 60.0), ('s', 1.0)];
        let part = part.to_lowercase();
        let (number, unit) = units.iter().find_map(|it| Some((part.strip_suffix(it.0)?, it.1)))?;
        *seconds.get_or_insert(0.0) +=
            number.trim().parse::<f64>().ok().filter(|it| *it >= 0.0)? * unit;
    }
    let limit = jiff::Timestamp::now().as_second().saturating_sub(seconds? as i64);
    Some(Criterion::Modified(if sign == "-" { limit..=i64::MAX } else { i64::MIN..=limit }))
}

/// Orders the results as Python sorts numbers, text and lists of them.
fn compare(a: &Value, b: &Value) -> Ordering {
    match (a, b) {
        (Value::Array(a), Value::Array(b)) => a
            .iter()
            .zip(b)
            .map(|(a, b)| compare(a, b))
            .find(|it| it.is_ne())
            .unwrap_or(Ordering::Equal),
        _ => (a.as_str(), a.as_i64()).cmp(&(b.as_str(), b.as_i64())),
    }
}
