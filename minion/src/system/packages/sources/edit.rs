//! Adds and removes a repository, and leaves whatever else an entry gives to apt.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail};

use super::entry::is_about_architectures;
use super::{Entry, List, Lists, Sources};

const SIGNED_BY: &str = "signed-by";

impl Sources {
    /// Has apt know `wanted`, or not if that is disabled. It returns an entry that it has replaced.
    ///
    /// The entries that [are managed](Self::is_managed) become `wanted`. Others keep their components
    /// and architectures, and only what they do not provide is added to `file`, or to the main list.
    pub(crate) fn put(&mut self, wanted: &Entry, file: Option<&Path>) -> Result<Option<Entry>> {
        if wanted.disabled {
            self.refuse_stanzas(wanted)?;
        }
        let mut missing = self.missing_from_stanzas(wanted);
        let mut lists = std::mem::take(&mut self.lists);
        let adjusted = self.adjust_others(&mut lists, wanted, file, &mut missing);
        let rewritten = self.rewrite_managed(&mut lists, wanted, file, &mut missing);
        if let Some(rest) = missing.0 {
            let path = file.unwrap_or(&self.main_list).to_owned();
            lists.entry(path).or_insert_with(|| List::new(b"")).push(&rest);
        }
        self.lists = lists;
        Ok(rewritten.or(adjusted))
    }

    fn missing_from_stanzas(&self, wanted: &Entry) -> Missing {
        let mut missing = Missing(Some(wanted.clone()));
        let entries = self.stanzas.iter().map(|(_, entry)| entry);
        entries.filter(|it| self.provides(it, wanted)).for_each(|it| missing.subtract(it));
        missing
    }

    /// The entries that are not managed lose what is to be disabled, or get the options that are wanted.
    fn adjust_others(
        &self,
        lists: &mut Lists,
        wanted: &Entry,
        file: Option<&Path>,
        missing: &mut Missing,
    ) -> Option<Entry> {
        let mut replaced = None;
        for (at, list) in lists {
            list.edit(|old| {
                if old.disabled
                    || !old.shares_a_component(wanted)
                    || self.is_managed(old, at, wanted, file)
                {
                    return None;
                }
                let new = match wanted.disabled {
                    true => self.without(old, wanted),
                    false => vec![self.with_options(old, wanted).unwrap_or_else(|| old.clone())],
                };
                new.iter()
                    .filter(|it| self.provides(it, wanted))
                    .for_each(|it| missing.subtract(it));
                (new != std::slice::from_ref(old)).then(|| {
                    replaced = Some(old.clone());
                    new
                })
            });
        }
        replaced
    }

    /// The first managed entry also gets what is missing. If none is enabled, one that is commented
    /// out gets it.
    fn rewrite_managed(
        &self,
        lists: &mut Lists,
        wanted: &Entry,
        file: Option<&Path>,
        missing: &mut Missing,
    ) -> Option<Entry> {
        let all =
            lists.iter().flat_map(|(at, list)| list.entries().map(move |it| (at.clone(), it)));
        let managed = all.filter(|(at, it)| self.is_managed(it, at, wanted, file));
        let (commented, mut chosen): (Vec<_>, Vec<_>) = managed.partition(|(_, it)| it.disabled);
        if chosen.is_empty() && missing.0.is_some() {
            let target = file.unwrap_or(&self.main_list);
            let usable = commented.into_iter().filter(|(at, _)| wanted.disabled || at == target);
            chosen.extend(usable.min_by_key(|(_, it)| !it.satisfies(wanted)));
        } else if !wanted.disabled {
            chosen.iter().for_each(|(_, it)| missing.subtract(it));
        }
        let mut replaced = None;
        for (at, list) in lists {
            list.edit(|old| {
                chosen.remove(chosen.iter().position(|(path, it)| path == at && it == old)?);
                let added = missing.0.take().map(|rest| rest.components).unwrap_or_default();
                let mut new = wanted.clone();
                new.components.retain(|it| {
                    added.contains(it) || (!old.disabled && old.components.contains(it))
                });
                if old.satisfies(&new) {
                    return Some(vec![old.clone()]);
                }
                replaced = Some(old.clone());
                Some(vec![new])
            });
        }
        replaced
    }

    /// As [`put`](Self::put), and `file` has no other entry afterwards.
    pub(crate) fn put_alone(&mut self, wanted: &Entry, file: &Path) -> Result<Option<Entry>> {
        let missing = self.missing_from_stanzas(wanted);
        let list = self.lists.entry(file.into()).or_insert_with(|| List::new(b""));
        let old = list.entries().find(|entry| entry.shares_a_component(wanted));
        let has_it = list.entries().any(|entry| entry.satisfies(wanted));
        if !has_it || list.active_lines() > usize::from(!wanted.disabled) {
            let is_needed = has_it || missing.0.is_some();
            if is_needed || list.active_lines() > 0 {
                list.clear();
            }
            if is_needed {
                list.push(wanted);
            }
        }
        Ok(self.put(wanted, Some(file))?.or(old))
    }

    /// apt has one key and one login for a URI and suite. So where [`put`](Self::put) has changed the
    /// `signed-by` or the login of an entry, those in the same file that shared it get the new one
    /// too. It returns them.
    pub(crate) fn share_key_and_login(
        &mut self,
        wanted: &Entry,
        file: Option<&Path>,
    ) -> Vec<Entry> {
        let mut followers = Vec::new();
        let key = wanted.options.get(SIGNED_BY);
        for (at, list) in self.lists.iter_mut().filter(|(at, _)| file.is_none_or(|it| it == *at)) {
            let before = List::new(self.found.get(at).map_or(&[], Vec::as_slice));
            let replaced = before.entries().find(|old| {
                (!wanted.disabled && !old.disabled && old.shares_a_component(wanted))
                    && (old.option(SIGNED_BY) != wanted.option(SIGNED_BY)
                        || !old.has_login_of(wanted))
                    && list.entries().all(|it| it != *old)
            });
            let Some(replaced) = replaced else { continue };
            list.edit(|old| {
                let mut new =
                    (!old.disabled && old.shares_a_release(wanted)).then(|| old.clone())?;
                if let Some(key) = key
                    && old.option(SIGNED_BY) == replaced.option(SIGNED_BY)
                    && old.option(SIGNED_BY) != wanted.option(SIGNED_BY)
                {
                    new.options.insert(SIGNED_BY.into(), key.clone());
                }
                if old.login() == replaced.login() && !old.has_login_of(wanted) {
                    new.uri.clone_from(&wanted.uri);
                }
                (new != *old).then(|| {
                    followers.push(new.clone());
                    vec![new]
                })
            });
        }
        followers
    }

    /// Takes `unwanted` from each entry. One that has nothing left goes, also if it is commented out.
    pub(crate) fn remove(&mut self, unwanted: &Entry) -> Result<()> {
        self.refuse_stanzas(unwanted)?;
        let mut lists = std::mem::take(&mut self.lists);
        for list in lists.values_mut() {
            list.edit(|old| {
                let rest = self.intersects(old, unwanted).then(|| self.without(old, unwanted))?;
                (!old.disabled || rest.is_empty()).then_some(rest)
            });
        }
        self.lists = lists;
        Ok(())
    }

    /// Whether `entry`, which is in the file `at`, is an earlier form of `wanted`. One that would lose
    /// a component or the host's architecture is that only in the state's own file, which the main
    /// list never is.
    fn is_managed(&self, entry: &Entry, at: &Path, wanted: &Entry, file: Option<&Path>) -> bool {
        if wanted.disabled {
            return self.without(entry, wanted).is_empty();
        }
        let is_own_file = file == Some(at) && !self.is_main_list(at);
        let (had, needed) = (entry.architectures(&self.architectures), self.needed(wanted));
        let loses = |own: &String| had.contains(&**own) && !needed.contains(&**own);
        let is_part =
            entry.has_only_components_of(wanted) && !self.architectures.first().is_some_and(loses);
        (entry.shares_a_component(wanted) && file.is_none_or(|file| file == at))
            && (!had.is_disjoint(&needed) && (is_own_file || is_part))
    }

    /// The architectures that `wanted` names, or else the host's own.
    fn needed<'a>(&'a self, wanted: &'a Entry) -> BTreeSet<&'a str> {
        wanted.architectures(self.architectures.get(..1).unwrap_or_default())
    }

    /// Whether apt gets from `entry` what `wanted` asks for, for the components that both have.
    fn provides(&self, entry: &Entry, wanted: &Entry) -> bool {
        let mut options = wanted.options.keys().filter(|name| !is_about_architectures(name));
        (!wanted.disabled && entry.shares_a_component(wanted))
            && entry.architectures(&self.architectures).is_superset(&self.needed(wanted))
            && entry.has_login_of(wanted)
            && options.all(|name| entry.option(name) == wanted.option(name))
    }

    /// `entry` with the options and the login of `wanted`, if it needs them and gives apt nothing else.
    fn with_options(&self, entry: &Entry, wanted: &Entry) -> Option<Entry> {
        let [own, wanted_ones] = [entry, wanted].map(|it| it.architectures(&self.architectures));
        let is_part = entry.has_only_components_of(wanted) && own.is_subset(&wanted_ones);
        let mut new = entry.clone();
        new.options.extend(wanted.options.clone());
        if !entry.has_login_of(wanted) {
            new.uri.clone_from(&wanted.uri);
        }
        (is_part && !self.provides(entry, wanted) && self.provides(&new, wanted)).then_some(new)
    }

    /// Whether apt fetches for `entry` some list of `unwanted`, which means all architectures
    /// unless it names some.
    fn intersects(&self, entry: &Entry, unwanted: &Entry) -> bool {
        let [own, others] = [entry, unwanted].map(|it| it.architectures(&self.architectures));
        entry.shares_a_component(unwanted)
            && (!unwanted.names_architectures() || !own.is_disjoint(&others))
    }

    /// The entries that give apt all that `entry` does, except for `unwanted`.
    fn without(&self, entry: &Entry, unwanted: &Entry) -> Vec<Entry> {
        if !self.intersects(entry, unwanted) {
            return vec![entry.clone()];
        }
        let is_unwanted =
            |it: &String| unwanted.components.is_empty() || unwanted.components.contains(it);
        let (taken, kept): (Vec<_>, _) = entry.components.iter().cloned().partition(is_unwanted);
        let mut rest = Vec::new();
        if !kept.is_empty() {
            rest.push(Entry { components: kept, ..entry.clone() });
        }
        let [own, others] = [entry, unwanted].map(|it| it.architectures(&self.architectures));
        let left = Vec::from_iter(&own - &others);
        if unwanted.names_architectures() && !left.is_empty() {
            let mut narrower = Entry { components: taken, ..entry.clone() };
            narrower.options.retain(|name, _| !is_about_architectures(name));
            narrower.options.insert("arch".into(), left.join(","));
            rest.push(narrower);
        }
        rest
    }

    fn refuse_stanzas(&self, unwanted: &Entry) -> Result<()> {
        if let Some((path, _)) = self.stanzas.iter().find(|(_, it)| self.intersects(it, unwanted)) {
            bail!("the repository is in {}, and Brine edits only .list files", path.display());
        }
        Ok(())
    }
}

/// The part of an entry that no other has provided yet.
struct Missing(Option<Entry>);

impl Missing {
    fn subtract(&mut self, provided: &Entry) {
        if let Some(entry) = &mut self.0 {
            entry.components.retain(|it| !provided.components.contains(it));
        }
        self.0.take_if(|entry| entry.components.is_empty());
    }
}
