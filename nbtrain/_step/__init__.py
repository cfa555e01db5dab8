"""One update and one evaluation, and the parts that they are made with. Nothing here knows where a run stands."""
