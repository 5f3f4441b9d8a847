//! The importers, on traces that the tests write.

mod cuts;
mod damage;
mod dialects;
mod flight;
mod refusals;
mod support;
