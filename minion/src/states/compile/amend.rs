//! What declarations do to one another: `extend`, `use`, the `_in` requisites, and `exclude`.

use std::collections::HashSet;

use anyhow::{Context, Result, bail};
use brine_common::python;
use brine_common::target::Pattern;
use brine_wire::value::{Value, json};

use super::declaration::{Declaration, Entry};
use super::requisites::{Reference, TOLD_BY, is_requisite};
use super::sls::{Exclusion, only_entry};
use super::{Faults, High};

/// A declaration, by its place among the entries and its place in the entry.
type Place = (usize, usize);

/// Each names other declarations, which get the requisite beside it.
const INVERTED: &[(&str, &str)] = &[
    ("listen_in", TOLD_BY),
    ("onchanges_in", "onchanges"),
    ("onfail_in", "onfail"),
    ("prereq_in", "prereq"),
    ("require_in", "require"),
    ("watch_in", "watch"),
];

impl High {
    pub(super) fn amend(mut self) -> Result<Self> {
        let mut faults = Faults::default();
        for (id, extension) in std::mem::take(&mut self.extends) {
            if !self.excludes_sls(&extension.origin.sls) {
                let outcome = self.extend(&id, &extension);
                faults.note(outcome.with_context(|| format!("{}: `extend`", extension.origin)));
            }
        }
        let is_excluded = |(id, entry): &(&String, &Entry)| {
            let names_it = |it: &Exclusion| matches!(it, Exclusion::Id(other) if other == *id);
            self.excludes.iter().any(names_it) || self.excludes_sls(&entry.origin.sls)
        };
        let excluded = HashSet::<String>::from_iter(
            self.entries.iter().filter(is_excluded).map(|it| it.0.clone()),
        );
        for place in self.places(|id, _, _| !excluded.contains(id)) {
            let outcome = self.lend(place).and_then(|()| self.invert(place));
            let (id, entry) = self.entry(place);
            faults.note(outcome.with_context(|| format!("{}: `{id}`", entry.origin)));
        }
        self.entries.retain(|id, _| !excluded.contains(id));
        faults.or(self)
    }

    fn extend(&mut self, id: &str, extension: &Entry) -> Result<()> {
        for more in &extension.declarations {
            let found = match self.entries.get_full(id) {
                Some((index, _, entry)) => {
                    vec![(index, entry.of_module(&more.module).unwrap_or(usize::MAX))]
                }
                None => self.find(&Reference { module: more.module.clone(), name: id.into() }),
            };
            let [(index, place)] = found[..] else {
                bail!(
                    "no one state has the id `{id}`; the file that declares it may need an `include`"
                );
            };
            let declarations = &mut self.entries[index].declarations;
            match declarations.get_mut(place) {
                Some(declaration) => declaration.extend(more),
                None if more.function.is_some() => declarations.push(more.clone()),
                None => bail!("`{id}` has no state of the module {}", more.module),
            }
        }
        Ok(())
    }

    /// `use` takes from others the arguments that a declaration lacks, and `use_in` gives them.
    fn lend(&mut self, place: Place) -> Result<()> {
        for requisite in ["use", "use_in"] {
            for other in self.take_targets(place, requisite)? {
                let (from, to) = if requisite == "use" { (other, place) } else { (place, other) };
                let is_own = |name: &str| is_requisite(name) || ["name", "names"].contains(&name);
                for (name, value) in self.declaration(from).arguments.clone() {
                    if !is_own(&name) {
                        self.declaration(to).arguments.entry(name).or_insert(value);
                    }
                }
            }
        }
        Ok(())
    }

    fn invert(&mut self, place: Place) -> Result<()> {
        for (requisite, inverse) in INVERTED {
            for other in self.take_targets(place, requisite)? {
                let id = self.entry(place).0.clone();
                let reference = json!([{(&self.declaration(place).module): id}]);
                self.declaration(other).append(inverse, reference);
            }
        }
        Ok(())
    }

    /// Removes a requisite from a declaration, and gives the declarations that it names.
    fn take_targets(&mut self, place: Place, requisite: &str) -> Result<Vec<Place>> {
        let listed = self.declaration(place).arguments.remove(requisite);
        let mut targets = Vec::new();
        for reference in Reference::all(listed.as_ref()) {
            let found = self.find(&reference);
            let complaint = format!("`{requisite}` names {reference}, which is not in this run");
            match reference.module.as_str() {
                _ if !found.is_empty() => targets.extend(found),
                // Salt passes over these, so trees that work have them.
                "id" | "sls" => self.declaration(place).warnings.push(complaint),
                _ => bail!(complaint),
            }
        }
        Ok(targets)
    }

    /// An id hides the states that have it as their name.
    fn find(&self, Reference { module, name }: &Reference) -> Vec<Place> {
        if module == "sls" {
            return self.places(|_, entry, _| entry.origin.sls == *name);
        }
        let is_of_module =
            |declaration: &Declaration| module == "id" || declaration.module == *module;
        let by_id = self.entries.get_full(name).and_then(|(index, _, entry)| {
            Some((index, entry.declarations.iter().position(is_of_module)?))
        });
        match by_id {
            Some(place) => vec![place],
            None => self.places(|_, _, it| is_of_module(it) && it.has_name(name)),
        }
    }

    fn places(&self, wanted: impl Fn(&str, &Entry, &Declaration) -> bool) -> Vec<Place> {
        let mut places = Vec::new();
        for (index, (id, entry)) in self.entries.iter().enumerate() {
            let own = entry.declarations.iter().enumerate();
            places.extend(
                own.filter(|(_, it)| wanted(id, entry, it)).map(|(place, _)| (index, place)),
            );
        }
        places
    }

    fn entry(&self, (index, _): Place) -> (&String, &Entry) {
        self.entries.get_index(index).expect("a place is of these entries")
    }

    fn declaration(&mut self, (index, place): Place) -> &mut Declaration {
        &mut self.entries[index].declarations[place]
    }

    fn excludes_sls(&self, sls: &str) -> bool {
        self.excludes.iter().any(|exclusion| {
            matches!(exclusion, Exclusion::Sls(glob) if matches!(Pattern::glob(glob).matches(sls), Ok(true)))
        })
    }
}

impl Declaration {
    /// Requisites are added to, and all else is replaced.
    fn extend(&mut self, more: &Self) {
        self.function = more.function.clone().or(self.function.take());
        for (name, value) in more.arguments.clone() {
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
