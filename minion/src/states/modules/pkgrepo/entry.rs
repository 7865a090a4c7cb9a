//! The entry and the key that the arguments of `pkgrepo.managed` describe for apt.

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::config::OneOrMany;
use brine_system::packages::boolean;
use brine_system::packages::sources::RepoEntry;

use super::arguments::{Managed, Part};
use super::key::{Key, KeySource};
use super::ppa::Ppa;

impl Managed {
    pub(super) fn ppa(&self) -> Result<Option<Ppa<'_>>> {
        Ppa::of(&self.name, self.ppa.as_deref())
    }

    /// `codename` gives the suite of a PPA without `dist`.
    pub(super) fn entry(&self, codename: fn() -> Result<String>) -> Result<RepoEntry> {
        let words = |OneOrMany(parts): &OneOrMany<Part>| {
            let words = parts.iter().flat_map(|part| part.split([',', ' ']));
            Vec::from_iter(words.filter(|word| !word.is_empty()).map(str::to_owned))
        };
        let mut entry = match self.ppa()? {
            Some(ppa) => {
                let login = self.ppa_auth.as_deref();
                let is_login = |it: &str| it.contains(':') && !it.contains([' ', '/', '@']);
                ensure!(login.is_none_or(is_login), "`ppa_auth` must be USER:PASSWORD");
                let suite = if self.dist.is_some() { "any".into() } else { codename()? };
                let mut entry = parse(&ppa.line(&suite, login))?;
                entry.options.insert("signed-by".into(), ppa.keyring());
                entry
            }
            None => parse(&self.name)?,
        };
        if let Some(uri) = &self.uri {
            ensure!(uri.contains(':') && !uri.contains([' ', '"']), "`uri` must be one URI");
            entry.uri = uri.to_string();
        }
        if let Some(trusted) = &self.trusted {
            let is_trusted = boolean(trusted).context("`trusted` must be true or false")?;
            entry.options.insert("trusted".into(), if is_trusted { "yes" } else { "no" }.into());
        }
        if let Some(suite) = &self.dist {
            ensure!(!suite.is_empty() && !suite.contains(' '), "`dist` must be one word");
            entry.suite = suite.to_string();
        }
        if let Some(components) = &self.comps {
            entry.components = words(components);
        }
        if let Some(architectures) = &self.architectures {
            entry.options.insert("arch".into(), words(architectures).join(","));
        }
        if let Some(path) = &self.signedby {
            ensure!(!path.contains(' '), "`signedby` cannot hold a space");
            entry.options.insert("signed-by".into(), path.to_string());
        }
        if let Some(OneOrMany(comments)) = &self.comments {
            let lines = comments.iter().flat_map(|it| it.lines()).map(str::trim);
            entry.comment = Vec::from_iter(lines).join(" ").trim().into();
            ensure!(
                !entry.comment.contains(char::is_control),
                "`comments` has a control character"
            );
        }
        entry.disabled = self.is_disabled()?.unwrap_or(entry.disabled);
        // apt refuses to do anything while one entry is malformed.
        ensure!(
            entry.components.is_empty() == entry.suite.ends_with('/'),
            "a suite needs a component, such as `main`, unless it ends in `/`, when it takes none"
        );
        Ok(entry)
    }

    /// Of several sources of a key, Salt uses the first of these. Launchpad has a public PPA's.
    pub(super) fn unused_key_arguments(&self) -> Result<Vec<&'static str>> {
        let is_public_ppa = self.ppa()?.is_some() && self.ppa_auth.is_none();
        let given = [
            ("keyid", self.keyid.is_some()),
            ("key_url", self.key_url.is_some()),
            ("key_text", self.key_text.is_some()),
        ];
        let mut unused = Vec::from_iter(given.into_iter().filter(|it| it.1).map(|it| it.0));
        let uses_launchpads_key =
            is_public_ppa && self.key_url.is_none() && self.key_text.is_none();
        if !unused.is_empty() && !uses_launchpads_key {
            unused.remove(0);
        }
        let is_used = self.keyid.is_some() && !unused.contains(&"keyid");
        unused.extend((self.keyserver.is_some() && !is_used).then_some("keyserver"));
        Ok(unused)
    }

    pub(super) fn key(&self, entry: &RepoEntry) -> Result<Option<Key<'_>>> {
        let source = match (&self.key_url, &self.key_text, &self.keyid, &self.keyserver) {
            (None, None, ids, server) if let Some(ppa) = self.ppa()? => match (&self.ppa_auth, ids)
            {
                (None, _) => KeySource::Launchpad(ppa.key_url()),
                (Some(_), None) => bail!("a private `ppa` needs its `keyid`"),
                (Some(_), Some(OneOrMany(ids))) => KeySource::server(
                    server.as_deref().unwrap_or("hkps://keyserver.ubuntu.com"),
                    ids,
                )?,
            },
            (_, _, Some(OneOrMany(ids)), Some(server)) => KeySource::server(server, ids)?,
            (_, _, Some(_), None) => bail!("`keyid` needs `keyserver`"),
            (None, None, ..) => return Ok(None),
            (Some(url), ..) => {
                let is_refused = url.starts_with("http:") && self.allow_insecure_key == Some(false);
                ensure!(!is_refused, "`key_url` is http, and `allow_insecure_key` is false");
                KeySource::Url(url.trim())
            }
            (None, Some(text), ..) => KeySource::Text(text),
        };
        let signed_by = entry.options.get("signed-by").map(String::as_str);
        ensure!(
            signed_by.is_some() || self.aptkey != Some(false),
            "`aptkey: False` needs `signed-by`, to say where the key goes"
        );
        Key::new(source, signed_by, &entry.uri).map(Some)
    }
}

pub(super) fn parse(name: &str) -> Result<RepoEntry> {
    let is_forbidden = |it: char| it.is_control() && it != '\t';
    ensure!(!name.trim().contains(is_forbidden), "the name must be one line");
    RepoEntry::parse(name).context("the name is not an entry of a sources list")
}
