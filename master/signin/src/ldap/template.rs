//! DNs and filters with `{{ username }}` in them.

use anyhow::{Context, Result, ensure};
use ldap3::{dn_escape, ldap_escape};

/// The text around each `{{ username }}`.
pub(super) struct Template(Vec<String>);

/// An attribute that a template compares with the name, and the text around the name in its value.
pub(super) struct Naming {
    pub(super) attribute: String,
    before: String,
    after: String,
}

impl Template {
    pub(super) fn parse(text: &str) -> Result<Self> {
        const WHY: &str = "the only template syntax that it may have is {{ username }}";
        ensure!(!text.contains("{%") && !text.contains("{#"), WHY);
        let mut pieces = text.trim().split("{{");
        let mut parts = Vec::from_iter(pieces.next().map(String::from));
        for piece in pieces {
            let rest = piece.split_once("}}").filter(|(name, _)| name.trim() == "username");
            parts.push(rest.context(WHY)?.1.into());
        }
        Ok(Self(parts))
    }

    pub(super) fn parse_filter(text: &str) -> Result<Self> {
        let filter = Self::parse(text)?;
        ensure!(ldap3::parse_filter(filter.filter("name")).is_ok(), "it is not an LDAP filter");
        Ok(filter)
    }

    pub(super) fn has_name(&self) -> bool {
        self.0.len() > 1
    }

    /// Active Directory also binds `NAME@DOMAIN` and `DOMAIN\NAME`, which are not DNs.
    pub(super) fn is_dn(&self) -> bool {
        self.0[0].contains('=')
    }

    pub(super) fn filter(&self, name: &str) -> String {
        self.0.join(&*ldap_escape(name))
    }

    pub(super) fn bind_name(&self, name: &str) -> String {
        if self.is_dn() { self.0.join(&*dn_escape(name)) } else { self.0.join(name) }
    }

    /// `delimiters` end a comparison: parentheses in a filter, and commas in a DN.
    pub(super) fn namings(&self, delimiters: &[char]) -> Vec<Naming> {
        let naming = |around: &[String]| {
            let (attribute, before) = around[0].rsplit(delimiters).next()?.split_once('=')?;
            Some(Naming {
                // A matching rule may follow a colon.
                attribute: attribute.split(':').next()?.trim().into(),
                before: before.into(),
                after: around[1].split(delimiters).next()?.into(),
            })
        };
        self.0.windows(2).filter_map(naming).collect()
    }
}

impl Naming {
    pub(super) fn whole(attribute: &str) -> Self {
        Self { attribute: attribute.into(), before: String::new(), after: String::new() }
    }

    /// The name as `value` spells it, if that differs from `typed` only in case. A directory also
    /// takes many other spellings as equal, such as letters of full width.
    pub(super) fn spelling<'a>(&self, value: &'a str, typed: &str) -> Option<&'a str> {
        let expected = format!("{}{typed}{}", self.before, self.after);
        let name = value.get(self.before.len()..value.len().checked_sub(self.after.len())?)?;
        (value.to_lowercase() == expected.to_lowercase()).then_some(name)
    }
}

/// The value of the first component of a DN, without its escapes. Other text is returned whole.
pub(super) fn first_value(dn: &str) -> String {
    let Some((_, rest)) = dn.split_once('=') else { return dn.into() };
    let (mut value, mut bytes) = (Vec::new(), rest.bytes());
    let digit = |byte: u8| char::from(byte).to_digit(16);
    while let Some(byte) = bytes.next() {
        match byte {
            b',' | b'+' => break,
            b'\\' => value.extend(bytes.next().and_then(|next| match digit(next) {
                Some(high) => Some((high << 4 | digit(bytes.next()?)?) as u8),
                None => Some(next),
            })),
            _ => value.push(byte),
        }
    }
    String::from_utf8_lossy(&value).into()
}
