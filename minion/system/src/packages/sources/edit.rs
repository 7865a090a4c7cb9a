//! Adds and removes a repository, and preserves anything else that an entry provides.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::entry::is_architecture_option;
use super::{AptSources, List, Lists, RepoEntry, stanzas};

const SIGNED_BY: &str = "signed-by";

impl AptSources {
    /// Adds `wanted` to the sources, or disables it if it is disabled. Returns an entry that was
    /// replaced, if any.
    ///
    /// [Managed](Self::is_managed) entries are rewritten to `wanted`. Other entries keep their
    /// components and architectures, and only what they do not provide is added to `file` or the
    /// main list.
    pub fn put(&mut self, wanted: &RepoEntry, file: Option<&Path>) -> Result<Option<RepoEntry>> {
        if wanted.disabled {
            self.retire_stanzas(std::slice::from_ref(wanted), true)?;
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

    fn missing_from_stanzas(&self, wanted: &RepoEntry) -> Missing {
        let mut missing = Missing(Some(wanted.clone()));
        let entries = self.stanzas.iter().map(|(_, entry)| entry);
        entries.filter(|it| self.provides(it, wanted)).for_each(|it| missing.subtract(it));
        missing
    }

    /// Updates the unmanaged entries: removes from them what is being disabled, or adds the wanted
    /// options.
    fn adjust_others(
        &self,
        lists: &mut Lists,
        wanted: &RepoEntry,
        file: Option<&Path>,
        missing: &mut Missing,
    ) -> Option<RepoEntry> {
        let mut replaced = None;
        for (file_path, list) in lists {
            list.edit(|old| {
                if old.disabled
                    || !old.shares_a_component(wanted)
                    || self.is_managed(old, file_path, wanted, file)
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

    /// Rewrites the managed entries, and adds the missing components to the first. If none is
    /// enabled, a commented-out one is reused.
    fn rewrite_managed(
        &self,
        lists: &mut Lists,
        wanted: &RepoEntry,
        file: Option<&Path>,
        missing: &mut Missing,
    ) -> Option<RepoEntry> {
        let all = lists
            .iter()
            .flat_map(|(file_path, list)| list.entries().map(move |it| (file_path.clone(), it)));
        let managed = all.filter(|(file_path, it)| self.is_managed(it, file_path, wanted, file));
        let (commented, mut chosen): (Vec<_>, Vec<_>) = managed.partition(|(_, it)| it.disabled);
        if chosen.is_empty() && missing.0.is_some() {
            let target = file.unwrap_or(&self.main_list);
            let usable = commented
                .into_iter()
                .filter(|(file_path, _)| wanted.disabled || file_path == target);
            chosen.extend(usable.min_by_key(|(_, it)| !it.satisfies(wanted)));
        } else if !wanted.disabled {
            chosen.iter().for_each(|(_, it)| missing.subtract(it));
        }
        let mut replaced = None;
        for (file_path, list) in lists {
            list.edit(|old| {
                chosen.remove(chosen.iter().position(|(path, it)| path == file_path && it == old)?);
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

    /// Like [`put`](Self::put), but also removes every other entry from `file`.
    pub fn put_exclusive(&mut self, wanted: &RepoEntry, file: &Path) -> Result<Option<RepoEntry>> {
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

    /// Copies a `signed-by` or login that [`put`](Self::put) changed to the entries in the same
    /// file that shared the old one, and returns those entries. apt allows only one key and one
    /// login for a URI and suite.
    pub fn share_key_and_login(
        &mut self,
        wanted: &RepoEntry,
        file: Option<&Path>,
    ) -> Vec<RepoEntry> {
        let mut siblings = Vec::new();
        let key = wanted.options.get(SIGNED_BY);
        for (file_path, list) in
            self.lists.iter_mut().filter(|(file_path, _)| file.is_none_or(|it| it == *file_path))
        {
            let before = List::new(self.original.get(file_path).map_or(&[], Vec::as_slice));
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
                    siblings.push(new.clone());
                    vec![new]
                })
            });
        }
        siblings
    }

    /// Removes `unwanted` from every entry. An entry with nothing left is deleted, even if it is
    /// commented out.
    pub fn remove(&mut self, unwanted: &[RepoEntry]) -> Result<()> {
        self.retire_stanzas(unwanted, false)?;
        unwanted.iter().for_each(|entry| self.remove_from_lists(entry));
        Ok(())
    }

    fn remove_from_lists(&mut self, unwanted: &RepoEntry) {
        let mut lists = std::mem::take(&mut self.lists);
        for list in lists.values_mut() {
            list.edit(|old| {
                let rest = self.intersects(old, unwanted).then(|| self.without(old, unwanted))?;
                (!old.disabled || rest.is_empty()).then_some(rest)
            });
        }
        self.lists = lists;
    }

    /// Whether `entry`, found in `file_path`, is an earlier version of `wanted`. An entry that
    /// would lose a component or the native architecture counts only if it is in the state's own
    /// file, which is never the main list.
    fn is_managed(
        &self,
        entry: &RepoEntry,
        file_path: &Path,
        wanted: &RepoEntry,
        file: Option<&Path>,
    ) -> bool {
        if wanted.disabled {
            return self.without(entry, wanted).is_empty();
        }
        let is_own_file = file == Some(file_path) && !self.is_main_list(file_path);
        let (current, needed) = (entry.architectures(&self.architectures), self.needed(wanted));
        let loses = |native: &String| current.contains(&**native) && !needed.contains(&**native);
        let is_subset =
            entry.has_only_components_of(wanted) && !self.architectures.first().is_some_and(loses);
        (entry.shares_a_component(wanted) && file.is_none_or(|file| file == file_path))
            && (!current.is_disjoint(&needed) && (is_own_file || is_subset))
    }

    /// The architectures that `wanted` names, or else the native one.
    fn needed<'a>(&'a self, wanted: &'a RepoEntry) -> BTreeSet<&'a str> {
        wanted.architectures(self.architectures.get(..1).unwrap_or_default())
    }

    /// Whether `entry` satisfies `wanted` for the components that they share.
    fn provides(&self, entry: &RepoEntry, wanted: &RepoEntry) -> bool {
        let mut options = wanted.options.keys().filter(|name| !is_architecture_option(name));
        (!wanted.disabled && entry.shares_a_component(wanted))
            && entry.architectures(&self.architectures).is_superset(&self.needed(wanted))
            && entry.has_login_of(wanted)
            && options.all(|name| entry.option(name) == wanted.option(name))
    }

    /// Returns `entry` with the options and login of `wanted`, if it needs them and provides
    /// nothing beyond `wanted`.
    fn with_options(&self, entry: &RepoEntry, wanted: &RepoEntry) -> Option<RepoEntry> {
        let [entry_architectures, wanted_ones] =
            [entry, wanted].map(|it| it.architectures(&self.architectures));
        let is_subset =
            entry.has_only_components_of(wanted) && entry_architectures.is_subset(&wanted_ones);
        let mut new = entry.clone();
        new.options.extend(wanted.options.clone());
        if !entry.has_login_of(wanted) {
            new.uri.clone_from(&wanted.uri);
        }
        (is_subset && !self.provides(entry, wanted) && self.provides(&new, wanted)).then_some(new)
    }

    /// Whether `entry` makes apt fetch any list of `unwanted`. If `unwanted` names no
    /// architectures, it covers all.
    fn intersects(&self, entry: &RepoEntry, unwanted: &RepoEntry) -> bool {
        let [entry_architectures, others] =
            [entry, unwanted].map(|it| it.architectures(&self.architectures));
        entry.shares_a_component(unwanted)
            && (!unwanted.names_architectures() || !entry_architectures.is_disjoint(&others))
    }

    /// Returns entries that provide everything that `entry` does, except `unwanted`.
    fn without(&self, entry: &RepoEntry, unwanted: &RepoEntry) -> Vec<RepoEntry> {
        if !self.intersects(entry, unwanted) {
            return vec![entry.clone()];
        }
        let is_unwanted =
            |it: &String| unwanted.components.is_empty() || unwanted.components.contains(it);
        let (taken, kept): (Vec<_>, _) = entry.components.iter().cloned().partition(is_unwanted);
        let mut rest = Vec::new();
        if !kept.is_empty() {
            rest.push(RepoEntry { components: kept, ..entry.clone() });
        }
        let [entry_architectures, others] =
            [entry, unwanted].map(|it| it.architectures(&self.architectures));
        let left = Vec::from_iter(&entry_architectures - &others);
        if unwanted.names_architectures() && !left.is_empty() {
            let mut narrower = RepoEntry { components: taken, ..entry.clone() };
            narrower.options.retain(|name, _| !is_architecture_option(name));
            narrower.options.insert("arch".into(), left.join(","));
            rest.push(narrower);
        }
        rest
    }

    /// Removes or disables the stanzas that have nothing but `unwanted`. Fails if one has more.
    fn retire_stanzas(&mut self, unwanted: &[RepoEntry], disables: bool) -> Result<()> {
        while let Some(path) = self.sources_file_with(unwanted) {
            let old = self.edited_stanzas.get(&path).unwrap_or(&self.original[&path]);
            let is_unwanted =
                |entry: &RepoEntry| unwanted.iter().any(|it| self.without(entry, it).is_empty());
            let new = stanzas::retire(old, disables, &is_unwanted);
            ensure!(
                new != *old,
                "the repository shares a stanza of {} with other sources, and Brine removes or \
                 disables only whole stanzas",
                path.display()
            );
            self.stanzas.retain(|(file_path, _)| *file_path != path);
            let entries = stanzas::entries(&String::from_utf8_lossy(&new));
            self.stanzas.extend(entries.into_iter().map(|entry| (path.clone(), entry)));
            self.edited_stanzas.insert(path, new);
        }
        Ok(())
    }

    fn sources_file_with(&self, unwanted: &[RepoEntry]) -> Option<PathBuf> {
        let has_any = |entry: &RepoEntry| unwanted.iter().any(|it| self.intersects(entry, it));
        self.stanzas.iter().find(|(_, entry)| has_any(entry)).map(|(path, _)| path.clone())
    }
}

/// The part of an entry that no other has provided yet.
struct Missing(Option<RepoEntry>);

impl Missing {
    fn subtract(&mut self, provided: &RepoEntry) {
        if let Some(entry) = &mut self.0 {
            entry.components.retain(|it| !provided.components.contains(it));
        }
        self.0.take_if(|entry| entry.components.is_empty());
    }
}
