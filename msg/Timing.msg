# The duration of one processing stage. The stage "total" includes all the others.
string stage
float32 seconds
