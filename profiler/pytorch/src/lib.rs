//! The probe that lets dltop watch an unmodified PyTorch program.
