//! What the ops, layers and optimisers compute.

mod basics;
mod cases;
mod differences;
mod errors;
mod models;
mod pytorch;
