//! Assigns each variable a slot, following Jinja's scoping rules.
//!
//! Each scope takes two passes. The first declares the names in the scope's own statements and
//! decides their initial values. The second binds them and descends into inner scopes, which
//! therefore see every outer name wherever it is declared.

use std::sync::Arc;

use indexmap::IndexMap;

use super::Template;
use super::tree::{
    Body, Expression, ExpressionKind, File, FilteredBody, For, Function, Locals, Macro, Slot,
    SlotInit, Statement, StatementKind as Kind, Target, Variable,
};
use crate::{Text, limits};

pub(super) fn resolve(template: &mut Template) {
    let own = |name: &str, is_named: bool| is_named.then(|| Text::from(name));
    resolve_root(&mut template.root, own("self", template.uses_self), true);
    for block in &mut template.blocks {
        let parameters = [own("self", block.uses_self), own("super", block.uses_super)];
        resolve_root(&mut block.function, parameters.into_iter().flatten(), false);
    }
}

fn resolve_root(
    function: &mut Function,
    parameters: impl IntoIterator<Item = Text>,
    is_file: bool,
) {
    let parameters = Vec::from_iter(parameters);
    let mut resolver = Resolver { is_file, ..Resolver::default() };
    function.slots = resolver.frame(|resolver| {
        resolver.scope(&mut function.body, |resolver, _| {
            for name in parameters.iter() {
                resolver.declare(name, Access::Parameter);
            }
        });
    });
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Write,
    /// A write inside an `if`.
    MaybeWrite,
    Parameter,
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Declare,
    Bind,
}

struct Name {
    index: usize,
    start: SlotInit,
    is_written: bool,
}

struct Scope {
    /// The index of its frame in [`Resolver::frames`].
    frame: usize,
    names: IndexMap<Text, Name>,
}

#[derive(Default)]
struct Resolver {
    is_file: bool,
    /// The number of slots in each enclosing frame, the outermost first.
    frames: Vec<usize>,
    scopes: Vec<Scope>,
}

fn unique<T>(shared: &mut Arc<T>) -> &mut T {
    Arc::get_mut(shared).expect("nothing shares the tree before it is compiled")
}

impl Resolver {
    /// Runs `inner` in a new frame, and returns the frame's size.
    fn frame(&mut self, inner: impl FnOnce(&mut Self)) -> usize {
        self.frames.push(0);
        inner(self);
        self.frames.pop().unwrap_or_default()
    }

    /// Resolves a scope. `header` visits the names that belong to it outside its statements, such
    /// as parameters.
    fn scope(&mut self, body: &mut Body, mut header: impl FnMut(&mut Self, Pass)) {
        self.scopes.push(Scope { frame: self.frames.len() - 1, names: IndexMap::new() });
        for pass in [Pass::Declare, Pass::Bind] {
            header(self, pass);
            self.statements(&mut body.statements, pass, Access::Write);
        }
        let names = self.scopes.pop().into_iter().flat_map(|scope| scope.names.into_values());
        body.scope = names.map(|name| (name.index, name.start)).collect();
    }

    fn find(&self, name: &str) -> Option<Slot> {
        self.scopes.iter().rev().find_map(|scope| {
            Some(Slot {
                index: scope.names.get(name)?.index,
                up: self.frames.len() - 1 - scope.frame,
            })
        })
    }

    fn declare(&mut self, name: &Text, access: Access) {
        let known = self.find(name);
        let (Some(scope), Some(slots)) = (self.scopes.last_mut(), self.frames.last_mut()) else {
            return;
        };
        let start = match (access, known) {
            (Access::Read, Some(_)) => return,
            (Access::Parameter, _) => SlotInit::Parameter,
            (_, Some(outer)) => SlotInit::Copy(outer),
            (Access::Write, None) => SlotInit::Empty,
            (Access::Read | Access::MaybeWrite, None) => SlotInit::Lookup(name.clone()),
        };
        let declared = scope.names.entry(name.clone()).or_insert_with(|| {
            *slots += 1;
            Name { index: *slots - 1, start, is_written: false }
        });
        declared.is_written |= access != Access::Read;
    }

    fn variable(&mut self, variable: &mut Variable, pass: Pass, access: Access) {
        match pass {
            Pass::Declare => self.declare(&variable.name, access),
            Pass::Bind => {
                variable.slot = self.find(&variable.name).expect("the first pass has declared it");
                variable.is_top_level = self.is_file && self.scopes.len() == 1;
            }
        }
    }

    fn target(&mut self, target: &mut Target, pass: Pass, access: Access) {
        match target {
            Target::Variable(variable) => self.variable(variable, pass, access),
            Target::Attribute(namespace, _) => self.variable(namespace, pass, Access::Read),
            Target::Tuple(all) => all.iter_mut().for_each(|one| self.target(one, pass, access)),
        }
    }

    fn expression(&mut self, expression: &mut Expression, pass: Pass) {
        match &mut *expression.kind {
            ExpressionKind::Variable { variable, .. } => {
                self.variable(variable, pass, Access::Read)
            }
            other => {
                limits::with_stack(|| other.each_child(&mut |child| self.expression(child, pass)))
            }
        }
    }

    fn locals(&self, locals: &mut Option<Locals>, pass: Pass) {
        if let (Some(locals), Pass::Bind) = (locals, pass) {
            let written =
                self.scopes.iter().flat_map(|scope| &scope.names).filter(|it| it.1.is_written);
            locals.extend(written.filter_map(|(name, _)| Some((name.clone(), self.find(name)?))));
        }
    }

    fn file(&mut self, file: &mut File, pass: Pass) {
        self.expression(&mut file.name, pass);
        self.locals(&mut file.locals, pass);
    }

    fn statements(&mut self, statements: &mut [Statement], pass: Pass, write: Access) {
        for statement in statements {
            limits::with_stack(|| self.own_names(&mut statement.kind, pass, write));
            if pass == Pass::Bind {
                self.inner_scopes(&mut statement.kind);
            }
        }
    }

    /// Visits the names of a statement that belong to the scope around it.
    fn own_names(&mut self, statement: &mut Kind, pass: Pass, write: Access) {
        match statement {
            Kind::Text(_) | Kind::Break | Kind::Continue | Kind::Autoescape(..) => {}
            Kind::Print { value, .. }
            | Kind::Do(value)
            | Kind::Extends(value)
            | Kind::CallBlock(value, _) => {
                self.expression(value, pass);
            }
            Kind::If { branches, otherwise } => {
                for (test, statements) in branches {
                    self.expression(test, pass);
                    self.statements(statements, pass, Access::MaybeWrite);
                }
                self.statements(otherwise, pass, Access::MaybeWrite);
            }
            Kind::Group(statements) => self.statements(statements, pass, write),
            Kind::For(each) => self.expression(&mut unique(each).over, pass),
            Kind::Set(target, value) => {
                self.expression(value, pass);
                self.target(target, pass, write);
            }
            Kind::SetBlock(target, _) => self.target(target, pass, write),
            Kind::FilterBlock(block) => self.filters(&mut block.filters, pass),
            Kind::With(assignments, _) => {
                assignments.iter_mut().for_each(|(_, value)| self.expression(value, pass));
            }
            Kind::Macro(name, _) => self.variable(name, pass, write),
            Kind::Include { file, .. } => self.file(file, pass),
            Kind::Import(file, name) => {
                self.file(file, pass);
                self.variable(name, pass, write);
            }
            Kind::FromImport(file, names) => {
                self.file(file, pass);
                names.iter_mut().for_each(|(_, name)| self.variable(name, pass, write));
            }
            Kind::Block { locals, .. } => self.locals(locals, pass),
        }
    }

    fn filters(&mut self, filters: &mut [(Text, super::tree::CallArguments)], pass: Pass) {
        for (_, arguments) in filters {
            arguments.each(&mut |argument| self.expression(argument, pass));
        }
    }

    fn inner_scopes(&mut self, statement: &mut Kind) {
        match statement {
            Kind::For(each) => self.for_loop(unique(each)),
            Kind::SetBlock(_, FilteredBody { filters, body, .. })
            | Kind::FilterBlock(FilteredBody { filters, body, .. }) => {
                self.scope(body, |resolver, pass| resolver.filters(filters, pass));
            }
            Kind::With(assignments, body) => self.scope(body, |resolver, pass| {
                for (target, _) in assignments.iter_mut() {
                    resolver.target(target, pass, Access::Parameter);
                }
            }),
            Kind::Autoescape(_, body) => self.scope(body, |_, _| {}),
            Kind::Macro(_, definition) | Kind::CallBlock(_, definition) => {
                self.macro_body(unique(definition))
            }
            _ => {}
        }
    }

    fn for_loop(&mut self, each: &mut For) {
        if let Some(condition) = &mut each.condition {
            condition.function.slots = self.frame(|resolver| {
                resolver.scope(&mut condition.function.body, |resolver, pass| {
                    resolver.target(&mut condition.target, pass, Access::Parameter);
                    resolver.expression(&mut condition.test, pass);
                });
            });
        }
        let mut bodies = |resolver: &mut Self| {
            resolver.scope(&mut each.body, |resolver, pass| {
                each.state
                    .iter_mut()
                    .for_each(|state| resolver.variable(state, pass, Access::Parameter));
                resolver.target(&mut each.target, pass, Access::Parameter);
            });
            resolver.scope(&mut each.otherwise, |_, _| {});
        };
        match &mut each.recursive_slots {
            Some(slots) => *slots = self.frame(bodies),
            None => bodies(self),
        }
    }

    fn macro_body(&mut self, definition: &mut Macro) {
        let Macro { parameters, caller, kwargs, varargs, function, .. } = definition;
        function.slots = self.frame(|resolver| {
            resolver.scope(&mut function.body, |resolver, pass| {
                let special = [&mut *caller, &mut *kwargs, &mut *varargs].into_iter().flatten();
                for name in parameters.iter_mut().map(|(name, _)| name).chain(special) {
                    resolver.variable(name, pass, Access::Parameter);
                }
                for default in parameters.iter_mut().filter_map(|(_, default)| default.as_mut()) {
                    resolver.expression(default, pass);
                }
            });
        });
    }
}
