//! Filters that read and write HTML and XML.

use std::net::Ipv6Addr;

use brine_jinja::text::{html_escaped, is_space};
use brine_jinja::{Arguments, Result, Table, Value, fail, nested, note_difference, spend};

use super::unless_undefined;

pub(super) const FILTERS: Table = &[
    ("striptags", strip_tags),
    ("urlize", urlize),
    ("xml", |arguments| unless_undefined(arguments, xml)),
];

/// The names of the characters from U+00A0 to U+00FF.
const LATIN_1_ENTITIES: &str = "nbsp iexcl cent pound curren yen brvbar sect uml copy ordf laquo \
    not shy reg macr deg plusmn sup2 sup3 acute micro para middot cedil sup1 ordm raquo frac14 \
    frac12 frac34 iquest Agrave Aacute Acirc Atilde Auml Aring AElig Ccedil Egrave Eacute Ecirc \
    Euml Igrave Iacute Icirc Iuml ETH Ntilde Ograve Oacute Ocirc Otilde Ouml times Oslash Ugrave \
    Uacute Ucirc Uuml Yacute THORN szlig agrave aacute acirc atilde auml aring aelig ccedil egrave \
    eacute ecirc euml igrave iacute icirc iuml eth ntilde ograve oacute ocirc otilde ouml divide \
    oslash ugrave uacute ucirc uuml yacute thorn yuml";

/// Further names, and their characters in the same order.
const OTHER_ENTITIES: (&str, &str) = (
    "amp lt gt quot apos ndash mdash lsquo rsquo ldquo rdquo bull hellip euro trade",
    "&<>\"'–—‘’“”•…€™",
);

fn strip_tags(arguments: Arguments) -> Result {
    let input = arguments.one()?.text()?;
    let (mut rest, mut kept) = (&*input, String::new());
    while let Some((before, tag)) = rest.split_once('<') {
        let after = match tag.strip_prefix("!--") {
            Some(comment) => comment.split_once("-->"),
            None => tag.split_once('>'),
        };
        let Some((_, after)) = after else { break };
        kept.push_str(before);
        rest = after;
    }
    kept.push_str(rest);
    let words = Vec::from_iter(kept.split(is_space).filter(|word| !word.is_empty()));
    Ok(unescaped(&words.join(" ")).into())
}

fn unescaped(html: &str) -> String {
    let mut parts = html.split('&');
    let mut out = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let is_name = |name: &str| name.chars().all(|c| c == '#' || c.is_ascii_alphanumeric());
        match part.split_once(';').filter(|(name, _)| !name.is_empty() && is_name(name)) {
            Some((name, rest)) if let Some(c) = entity(name) => {
                out.push(c);
                out.push_str(rest);
            }
            unknown => {
                if unknown.is_some() {
                    note_difference("a rare HTML entity in `striptags`, which Salt may decode");
                }
                out.extend(["&", part]);
            }
        }
    }
    out
}

fn entity(name: &str) -> Option<char> {
    let Some(number) = name.strip_prefix('#') else {
        let latin = LATIN_1_ENTITIES.split(' ').zip('\u{a0}'..);
        let mut all = OTHER_ENTITIES.0.split(' ').zip(OTHER_ENTITIES.1.chars()).chain(latin);
        return all.find(|(known, _)| *known == name).map(|(_, c)| c);
    };
    let code = match number.strip_prefix(['x', 'X']) {
        Some(digits) => u32::from_str_radix(digits, 16),
        None => number.parse(),
    };
    char::from_u32(code.ok()?).filter(|c| !c.is_control() || c.is_ascii_whitespace())
}

fn urlize(arguments: Arguments) -> Result {
    let caller = arguments.caller();
    let [input, limit, nofollow, target, rel, schemes] = arguments.bind([
        "value",
        "trim_url_limit",
        "nofollow",
        "target",
        "rel",
        "extra_schemes",
    ])?;
    let limit = limit.non_none().map_or(Ok(i64::MAX), |it| it.integer())?.max(0) as usize;
    let schemes = if schemes.flag(false)? { schemes.value()?.members()? } else { Vec::new() };
    let mut relations = std::collections::BTreeSet::from(["noopener"]);
    relations.extend(if rel.flag(false)? { rel.text()? } else { "" }.split_whitespace());
    relations.extend(nofollow.flag(false)?.then_some("nofollow"));
    let mut attributes = format!(" rel=\"{}\"", html_escaped(&Vec::from_iter(relations).join(" ")));
    if target.flag(false)? {
        attributes += &format!(" target=\"{}\"", html_escaped(target.text()?));
    }
    let link = |word: &str| {
        let has_scheme = |scheme: &str| word != scheme && word.starts_with(scheme);
        if is_url(word) {
            let scheme =
                if has_scheme("http://") || has_scheme("https://") { "" } else { "https://" };
            let cut = word.char_indices().nth(limit).map(|(at, _)| format!("{}...", &word[..at]));
            format!("<a href=\"{scheme}{word}\"{attributes}>{}</a>", cut.as_deref().unwrap_or(word))
        } else if let Some(address) = word.strip_prefix("mailto:").filter(|it| is_email(it)) {
            format!("<a href=\"{word}\">{address}</a>")
        } else if is_email(word) && !has_scheme("www.") && !has_scheme("@") && !word.contains(':') {
            format!("<a href=\"mailto:{word}\">{word}</a>")
        } else if schemes.iter().filter_map(Value::as_str).any(has_scheme) {
            format!("<a href=\"{word}\"{attributes}>{word}</a>")
        } else {
            word.to_owned()
        }
    };
    let (html, mut out) = (caller.filter("e", &[input.take()?])?.text()?, String::new());
    for spaced in html.split_inclusive(is_space) {
        spend(64 + 2 * spaced.len() + attributes.len() + schemes.len())?;
        let word = without_punctuation(spaced.trim_end_matches(is_space));
        out.extend([&spaced[..word.start], &link(&spaced[word.clone()]), &spaced[word.end..]]);
    }
    Ok(if caller.is_autoescaped() { Value::Markup(out.into()) } else { out.into() })
}

/// The part of a word inside its brackets and before its final punctuation. A bracket that closes
/// one inside the part stays in it.
fn without_punctuation(word: &str) -> std::ops::Range<usize> {
    let (mut start, mut end) = (0, word.len());
    while let Some(mark) = ["(", "<", "&lt;"].iter().find(|it| word[start..].starts_with(**it)) {
        start += mark.len();
    }
    let closers = [")", ">", ".", ",", "&gt;"];
    while let Some(mark) = closers.iter().find(|it| word[start..end].ends_with(**it)) {
        end -= mark.len();
    }
    for (open, close) in [("(", ")"), ("<", ">"), ("&lt;", "&gt;")] {
        let opened = word[start..end].matches(open).count();
        if opened > word[start..end].matches(close).count() {
            let last = word[end..].match_indices(close).take(opened).last();
            end += last.map_or(0, |(at, _)| at + close.len());
        }
    }
    start..end
}

fn is_made_of(text: &str, others: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || c == '_' || others.contains(c))
}

fn is_url(word: &str) -> bool {
    let word = word.to_lowercase();
    let after_scheme = word.strip_prefix("http://").or(word.strip_prefix("https://"));
    let authority = after_scheme.unwrap_or(&word).split(['/', '?', '#']).next().unwrap_or_default();
    let is_number = |text: &str, most| {
        (1..=most).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_digit())
    };
    let with_port = authority.rsplit_once(':').filter(|(_, port)| is_number(port, 5));
    let host = with_port.map_or(authority, |(host, _)| host);
    if let Some(address) = host.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
        return after_scheme.is_some() && address.parse::<Ipv6Addr>().is_ok();
    }
    let mut labels = Vec::from_iter(host.split('.'));
    if labels.len() == 4 && labels.iter().all(|label| is_number(label, 3)) {
        return after_scheme.is_some();
    }
    let top = labels.pop().unwrap_or_default();
    let is_sized = |label: &str| (2..=63).contains(&label.chars().count());
    let is_domain = if after_scheme.is_some() || labels.first() == Some(&"www") {
        is_sized(top) && top.bytes().all(|byte| byte.is_ascii_alphabetic())
            || top.strip_prefix("xn--").is_some_and(|rest| is_made_of(rest, "%"))
    } else {
        let is_common = ["com", "net", "int", "edu", "gov", "org", "info", "mil"].contains(&top);
        is_common && !labels.is_empty() && labels.iter().all(|label| is_sized(label))
    };
    is_domain && labels.iter().all(|label| is_made_of(label, "%-"))
}

fn is_email(word: &str) -> bool {
    let Some((user, host)) = word.rsplit_once('@') else { return false };
    let Some((name, top)) = host.rsplit_once('.') else { return false };
    !user.is_empty()
        && !name.starts_with(['.', '-'])
        && is_made_of(name, ".-")
        && is_made_of(top, "")
}

fn xml(arguments: Arguments) -> Result {
    let value = arguments.one()?;
    let root = value.as_dict().filter(|map| map.len() == 1).and_then(|map| map.iter().next());
    let Some((tag, content)) = root.filter(|(_, content)| !matches!(content, Value::List(_)))
    else {
        fail!("`xml` needs a map with one key, which is the root element");
    };
    let mut out = String::from("<?xml version=\"1.0\" ?>\n");
    write_element(&mut out, &tag, &content, 0).map(|()| Value::Markup(out.into()))
}

/// A list repeats the element. In a map, lists and maps are children and the rest are attributes.
fn write_element(out: &mut String, tag: &Value, content: &Value, depth: usize) -> Result<()> {
    let (name, margin) = (xml_name(tag)?, " ".repeat(depth));
    let (mut attributes, mut inside) = (String::new(), String::new());
    match content {
        Value::List(members) => {
            return nested(|| {
                members.iter().try_for_each(|it| write_element(out, tag, &it, depth))
            });
        }
        Value::Dict(entries) => {
            for (key, value) in entries.iter() {
                if matches!(value, Value::List(_) | Value::Dict(_)) {
                    nested(|| write_element(&mut inside, &key, &value, depth + 1))?;
                } else {
                    attributes += &format!(" {}=\"{}\"", xml_name(&key)?, xml_text(&value)?);
                }
            }
            if !inside.is_empty() {
                inside = format!("\n{inside}{margin}");
            }
        }
        Value::None | Value::Tuple(_) | Value::Object(_) => {
            fail!("{} cannot be written as XML", content.kind())
        }
        _ => inside = xml_text(content)?,
    }
    let end = if inside.is_empty() { "/>".into() } else { format!(">{inside}</{name}>") };
    let element = format!("{margin}<{name}{attributes}{end}\n");
    spend(64 + element.len()).map(|()| out.push_str(&element))
}

fn xml_name(key: &Value) -> Result<&str> {
    let starts_well = |name: &str| name.starts_with(|c: char| c == '_' || c.is_alphabetic());
    match key.as_str() {
        Some(name) if starts_well(name) && is_made_of(name, ".-:") => Ok(name),
        _ => fail!("a key cannot be the name of an XML element or attribute"),
    }
}

fn xml_text(value: &Value) -> Result<String> {
    let text = value.text()?;
    if text.contains(|c| c < ' ' && !matches!(c, '\t' | '\n' | '\r')) {
        fail!("XML cannot hold a control character");
    }
    Ok(html_escaped(&text).replace("&#39;", "'").replace("&#34;", "&quot;"))
}
