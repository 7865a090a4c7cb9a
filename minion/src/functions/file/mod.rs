//! `file.*`: this host's files.

/// A table of functions of the `file` family. Each is written as its help, its arguments in Salt's
/// order, and code that gives its answer.
macro_rules! functions {
    ($(
        $(#[doc = $help:literal])+
        fn $name:ident($($(#[$rule:meta])* $argument:ident: $kind:ty),* $(,)?) $body:block
    )*) => {
        &[$({
            #[derive(serde::Deserialize)]
            struct Arguments {
                $($(#[$rule])* $argument: $kind),*
            }

            impl crate::functions::Task for Arguments {
                const NAME: &str = concat!("file.", stringify!($name));
                const HELP: &str = concat!($($help),+).trim_ascii_start();

                fn run(self, _: &crate::functions::Work) -> anyhow::Result<crate::functions::Return> {
                    let Self { $($argument),* } = self;
                    Ok(crate::functions::Return::ok($body))
                }
            }

            HostFunction::of::<crate::functions::Blocking<Arguments>>()
        }),*]
    };
}

pub(super) mod changes;
pub(super) mod edits;
pub(super) mod queries;
