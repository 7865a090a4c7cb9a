//! Applies the ways in which declarations change each other: `extend`, `use`, the `_in` requisites
//! and `exclude`.

use std::collections::HashSet;

use anyhow::{Context, Result, bail};
use brine_matchers::Pattern;
use brine_runtime::python;
use brine_wire::value::{Value, json};

use super::HighState;
use super::declaration::{Declaration, IdDeclaration};
use super::requisites::{AbsentListen, LISTEN_IN_KEY, Reference, is_requisite};
use super::sls::{Exclusion, only_entry};
use crate::error::{CompileErrors, StateError};

/// The index of an id among the entries, and of a declaration within that entry.
type DeclarationIndex = (usize, usize);

/// Each `_in` requisite, with the requisite that it adds to the declarations it names.
const INVERTED: &[(&str, &str)] = &[
    ("listen_in", LISTEN_IN_KEY),
    ("onchanges_in", "onchanges"),
    ("onfail_in", "onfail"),
    ("prereq_in", "prereq"),
    ("require_in", "require"),
    ("watch_in", "watch"),
];

impl HighState {
    pub(super) fn reconcile(mut self) -> Result<Self, StateError> {
        let mut errors = CompileErrors::default();
        for (id, extension) in std::mem::take(&mut self.extends) {
            if !self.excludes_sls(&extension.origin.sls) {
                let outcome = self.extend(&id, &extension);
                errors.record(outcome.with_context(|| format!("{}: `extend`", extension.origin)));
            }
        }
        let is_excluded = |(id, entry): &(&String, &IdDeclaration)| {
            let matches_id = |it: &Exclusion| matches!(it, Exclusion::Id(other) if other == *id);
            self.excludes.iter().any(matches_id) || self.excludes_sls(&entry.origin.sls)
        };
        let excluded = HashSet::<String>::from_iter(
            self.entries.iter().filter(is_excluded).map(|it| it.0.clone()),
        );
        for position in self.positions(|id, _, _| !excluded.contains(id)) {
            let outcome = self.apply_use(position).and_then(|()| self.invert_requisites(position));
            let (id, entry) = self.entry(position);
            errors.record(outcome.with_context(|| format!("{}: `{id}`", entry.origin)));
        }
        self.entries.retain(|id, _| !excluded.contains(id));
        errors.into_result(self)
    }

    fn extend(&mut self, id: &str, extension: &IdDeclaration) -> Result<()> {
        for extra in &extension.declarations {
            let found = match self.entries.get_full(id) {
                Some((index, _, entry)) => {
                    vec![(index, entry.position_of_module(&extra.module).unwrap_or(usize::MAX))]
                }
                None => self.find(&Reference { module: extra.module.clone(), name: id.into() }),
            };
            let [(index, position)] = found[..] else {
                bail!(
                    "no one state has the id `{id}`; the file that declares it may need an `include`"
                );
            };
            let declarations = &mut self.entries[index].declarations;
            match declarations.get_mut(position) {
                Some(declaration) => declaration.extend(extra),
                None if extra.function.is_some() => declarations.push(extra.clone()),
                None => bail!("`{id}` has no state of the module {}", extra.module),
            }
        }
        Ok(())
    }

    /// Applies `use`, which copies missing arguments from other declarations, and `use_in`, which
    /// copies them to others.
    fn apply_use(&mut self, position: DeclarationIndex) -> Result<()> {
        for requisite in ["use", "use_in"] {
            for other in self.take_targets(position, requisite)? {
                let (from, to) =
                    if requisite == "use" { (other, position) } else { (position, other) };
                let is_not_inherited =
                    |name: &str| is_requisite(name) || ["name", "names"].contains(&name);
                for (name, value) in self.declaration(from).arguments.clone() {
                    if !is_not_inherited(&name) {
                        self.declaration(to).arguments.entry(name).or_insert(value);
                    }
                }
            }
        }
        Ok(())
    }

    fn invert_requisites(&mut self, position: DeclarationIndex) -> Result<()> {
        for (requisite, inverse) in INVERTED {
            for other in self.take_targets(position, requisite)? {
                let id = self.entry(position).0.clone();
                let reference = json!([{(&self.declaration(position).module): id}]);
                self.declaration(other).append(inverse, reference);
            }
        }
        Ok(())
    }

    /// Removes a requisite from a declaration, and returns the declarations that it names.
    fn take_targets(
        &mut self,
        position: DeclarationIndex,
        requisite: &str,
    ) -> Result<Vec<DeclarationIndex>> {
        let listed = self.declaration(position).arguments.remove(requisite);
        let mut targets = Vec::new();
        for reference in Reference::all(listed.as_ref()) {
            let found = self.find(&reference);
            let message = format!("`{requisite}` names {reference}, which is not in this run");
            match reference.module.as_str() {
                _ if !found.is_empty() => targets.extend(found),
                // Salt ignores these, so working trees contain them.
                "id" | "sls" => self.declaration(position).warnings.push(message),
                _ if requisite == "listen_in" => {
                    let Reference { module, name } = reference;
                    let absent = AbsentListen { module, name, is_listener: true };
                    self.declaration(position).absent_listens.push(absent);
                }
                _ => bail!(message),
            }
        }
        Ok(targets)
    }

    /// Finds the declarations that a reference names. A match by id takes precedence over matches
    /// by name.
    fn find(&self, Reference { module, name }: &Reference) -> Vec<DeclarationIndex> {
        if module == "sls" {
            return self.positions(|_, entry, _| entry.origin.sls == *name);
        }
        let is_of_module =
            |declaration: &Declaration| module == "id" || declaration.module == *module;
        let by_id = self.entries.get_full(name).and_then(|(index, _, entry)| {
            Some((index, entry.declarations.iter().position(is_of_module)?))
        });
        match by_id {
            Some(position) => vec![position],
            None => self.positions(|_, _, it| is_of_module(it) && it.has_name(name)),
        }
    }

    fn positions(
        &self,
        wanted: impl Fn(&str, &IdDeclaration, &Declaration) -> bool,
    ) -> Vec<DeclarationIndex> {
        let mut positions = Vec::new();
        for (index, (id, entry)) in self.entries.iter().enumerate() {
            let declarations = entry.declarations.iter().enumerate();
            positions.extend(
                declarations
                    .filter(|(_, it)| wanted(id, entry, it))
                    .map(|(position, _)| (index, position)),
            );
        }
        positions
    }

    fn entry(&self, (index, _): DeclarationIndex) -> (&String, &IdDeclaration) {
        self.entries.get_index(index).expect("the index is into these entries")
    }

    fn declaration(&mut self, (index, position): DeclarationIndex) -> &mut Declaration {
        &mut self.entries[index].declarations[position]
    }

    fn excludes_sls(&self, sls: &str) -> bool {
        self.excludes.iter().any(|exclusion| {
            matches!(exclusion, Exclusion::Sls(glob) if matches!(Pattern::glob(glob).matches(sls), Ok(true)))
        })
    }
}

impl Declaration {
    /// Merges an `extend` into this declaration. Requisites are appended, and other arguments are
    /// replaced.
    fn extend(&mut self, extra: &Self) {
        self.function = extra.function.clone().or(self.function.take());
        for (name, value) in extra.arguments.clone() {
            if name == "name" {
                self.arguments.remove("names");
            }
            match is_requisite(&name) && !name.ends_with("_in") {
                true => self.append(&name, value),
                false => drop(self.arguments.insert(name, value)),
            }
        }
    }

    fn has_name(&self, wanted: &str) -> bool {
        let listed = self.arguments.get("names").and_then(Value::as_array).into_iter().flatten();
        let text =
            |name: &Value| only_entry(name).map_or_else(|| python::text(name), |it| it.0.into());
        listed.chain(self.arguments.get("name")).any(|name| text(name) == wanted)
    }
}
