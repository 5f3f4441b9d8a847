//! Text and JSON reports, and the CI verdict, for a dltop profile.
