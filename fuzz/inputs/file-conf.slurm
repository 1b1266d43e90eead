TmpFS=/tmp/%n.%h
SrunPortRange=60001-60100
