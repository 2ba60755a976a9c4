"""What a pass has to prove. `proofs` lists the five proofs, and each has a module of its own."""
