"""int8. `stages.py` orders the work, and the other files each do one stage."""
